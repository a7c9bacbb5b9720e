"""The bytes that each token adds to a text."""

import re
from contextlib import suppress
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself and the rest as U+0100 onwards."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTE_LEVEL = _byte_level_alphabet()


class Vocabulary:
    """Maps token ids to bytes, so that a character which spans tokens stays whole."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        added = tokenizer.added_tokens_decoder
        self.added: dict[int, str] = {token_id: token.content for token_id, token in added.items()}
        self.special: set[int] = {token_id for token_id, token in added.items() if token.special}
        self.special.update(tokenizer.all_special_ids)
        pieces: dict[str, int] = self._backend.get_vocab(with_added_tokens=True)
        self.ids = list(pieces.values())

        decoder = self._backend.decoder
        decoder_config = decoder.__getstate__().decode() if decoder else ""
        self._byte_level = '"ByteLevel"' in decoder_config
        self._byte_fallback = '"ByteFallback"' in decoder_config
        # SentencePiece drops the space before a text's first token, so decode behind another.
        self._anchor = self._backend.encode("a", add_special_tokens=False).ids or self.ids[:1]
        self._anchor_size = len(self._decode(self._anchor))
        self._bytes_cache: dict[int, bytes] = {}
        # The text of each ordinary token seen so far whose bytes are valid UTF-8.
        self.plain_text: dict[int, str] = {}

    @property
    def pieces(self) -> dict[int, str]:
        return {
            token_id: piece
            for piece, token_id in self._backend.get_vocab(with_added_tokens=True).items()
        }

    @property
    def markers(self) -> set[int]:
        """The tokens that mean more than their text, such as `<tool_call>`, flagged or not."""
        tags = {token for token, text in self.added.items() if text[0] + text[-1] == "<>"}
        return self.special | tags

    def bytes_of(self, token: int) -> bytes:
        if token not in self._bytes_cache:
            data = self._look_up(token)
            self._bytes_cache[token] = data
            if token not in self.added and token not in self.special:
                with suppress(UnicodeDecodeError):
                    self.plain_text[token] = data.decode()
        return self._bytes_cache[token]

    def name_of(self, token: int) -> str:
        """Return a token's text. Part of a character is written as OpenAI does, in hex."""
        data = self.bytes_of(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _look_up(self, token: int) -> bytes:
        piece = self._backend.id_to_token(token)
        if piece is None:
            return b""
        if self._byte_level:
            if token not in self.added and all(letter in _BYTE_LEVEL for letter in piece):
                return bytes(_BYTE_LEVEL[letter] for letter in piece)
            return piece.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return self._decode([*self._anchor, token])[self._anchor_size :].encode()

    def _decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)
