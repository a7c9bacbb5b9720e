"""Any tokenizer's vocabulary, in the form that llguidance takes.

llguidance can read tokenizer.json itself, but only two kinds of it. Given the bytes from which an
output's text is made, it checks exactly the text that the user gets.
"""

from functools import cached_property
from typing import Any

from jaxinfer.text.literal_encoder import LiteralEncoder
from jaxinfer.text.vocabulary import Vocabulary


class GrammarTokens:
    """What llguidance's `TokenizerWrapper` wraps. Its attributes have the names that it reads."""

    # The engine decides which tokens end an output, so llguidance gets an id past the vocabulary.
    eos_token_id = None
    bos_token_id = None

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        vocabulary = Vocabulary(tokenizer)
        # A marker such as `<tool_call>` means more than its text, even if it is not flagged.
        special = vocabulary.special | {
            id_ for id_, text in vocabulary.added.items() if text[0] + text[-1] == "<>"
        }
        self.tokens = [vocabulary.bytes_of(id_) for id_ in range(vocab_size)]
        self.special_token_ids = sorted(special)
        self._text_of = {
            id_: data for id_, data in enumerate(self.tokens) if data and id_ not in special
        }
        spellings = {text for id_, text in vocabulary.added.items() if id_ in special}
        self._encoder = LiteralEncoder(tokenizer.backend_tokenizer, spellings, frozenset(special))

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for a text that a grammar forces. They must spell it exactly."""
        # Behind a line break, the first word gets no prefix space from SentencePiece.
        for prefix in ("", "\n"):
            token_ids = self._encoder.encode(prefix + data.decode(), add_special_tokens=False)
            if tail := self._tail_that_spells(data, token_ids):
                return tail
        return self._longest_matches(data)  # A normalizer has changed the text.

    def _tail_that_spells(self, data: bytes, token_ids: list[int]) -> list[int] | None:
        end = len(data)
        for index in reversed(range(len(token_ids))):
            piece = self._text_of.get(token_ids[index])
            if piece is None or not data.endswith(piece, 0, end):
                return None
            end -= len(piece)
            if end == 0:
                return token_ids[index:]
        return None

    def _longest_matches(self, data: bytes) -> list[int]:
        """This stops at a byte that no token has, where the grammar then finds that none fits."""
        token_ids = []
        start = 0
        while start < len(data):
            pieces = (data[start : start + size] for size in self._sizes)
            piece = next((piece for piece in pieces if piece in self._id_of), None)
            if piece is None:
                break
            token_ids.append(self._id_of[piece])
            start += len(piece)
        return token_ids

    @cached_property
    def _id_of(self) -> dict[bytes, int]:
        return {data: id_ for id_, data in self._text_of.items()}

    @cached_property
    def _sizes(self) -> list[int]:
        return sorted(set(map(len, self._id_of)), reverse=True)
