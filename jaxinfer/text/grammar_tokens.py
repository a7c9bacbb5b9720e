"""Any tokenizer's vocabulary, in the form that llguidance takes.

llguidance can read tokenizer.json itself, but only two kinds of it. Given the bytes from which an
output's text is made, it checks exactly the text that the user gets.
"""

from functools import cached_property
from typing import Any

from jaxinfer.text.literal_encoder import LiteralEncoder
from jaxinfer.text.vocabulary import Vocabulary


class GrammarTokens:
    """The object that llguidance's `TokenizerWrapper` wraps, which fixes the attribute names."""

    # The engine decides which tokens end an output, so llguidance gets an id past the vocabulary.
    eos_token_id = None
    bos_token_id = None

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        vocabulary = Vocabulary(tokenizer)
        special = vocabulary.markers
        self.tokens = [vocabulary.bytes_of(token_id) for token_id in range(vocab_size)]
        self.special_token_ids = sorted(special)
        self._bytes_by_id = {
            token_id: data
            for token_id, data in enumerate(self.tokens)
            if data and token_id not in special
        }
        spellings = {text for token_id, text in vocabulary.added.items() if token_id in special}
        self._encoder = LiteralEncoder(tokenizer.backend_tokenizer, spellings, frozenset(special))

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize a text that a grammar forces. The tokens must spell it exactly."""
        # Behind a line break, the first word gets no prefix space from SentencePiece.
        for prefix in ("", "\n"):
            token_ids = self._encoder.encode(prefix + data.decode(), add_special_tokens=False)
            if tail := self._tail_that_spells(data, token_ids):
                return tail
        return self._longest_matches(data)  # A normalizer has changed the text.

    def _tail_that_spells(self, data: bytes, token_ids: list[int]) -> list[int] | None:
        """Return the suffix of `token_ids` whose bytes are exactly `data`, if there is one."""
        end = len(data)
        for index in reversed(range(len(token_ids))):
            piece = self._bytes_by_id.get(token_ids[index])
            if piece is None or not data.endswith(piece, 0, end):
                return None
            end -= len(piece)
            if end == 0:
                return token_ids[index:]
        return None

    def _longest_matches(self, data: bytes) -> list[int]:
        """Tokenize greedily. At a byte that no token has, stop: the grammar then reports it."""
        token_ids = []
        start = 0
        while start < len(data):
            pieces = (data[start : start + size] for size in self._token_lengths)
            piece = next((piece for piece in pieces if piece in self._id_by_bytes), None)
            if piece is None:
                break
            token_ids.append(self._id_by_bytes[piece])
            start += len(piece)
        return token_ids

    @cached_property
    def _id_by_bytes(self) -> dict[bytes, int]:
        return {data: token_id for token_id, data in self._bytes_by_id.items()}

    @cached_property
    def _token_lengths(self) -> list[int]:
        return sorted(set(map(len, self._id_by_bytes)), reverse=True)
