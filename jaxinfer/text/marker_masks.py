"""Sets of tokens around a thought's markers, as bits in `numpy.packbits` order."""

from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np

from jaxinfer.text.reasoning_formats import ReasoningFormat
from jaxinfer.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from jaxinfer.text.grammar import Grammar


class MarkerMasks:
    """Each set takes a pass over the vocabulary, so it is made once, when it is first needed."""

    def __init__(self, form: ReasoningFormat, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self.start = form.start.encode()
        self._end = form.end.encode()
        self._end_is_a_token = form.end in vocabulary.added.values()
        self._ends_on_own_line = form.ends_on_own_line
        self.spelling = cache(self._spelling)
        self.longest_spelling = cache(self._longest_spelling)
        self.running_past_end = cache(self._running_past_end)

    def bytes_of(self, token: int) -> bytes:
        return self._vocabulary.bytes_of(token)

    def of(self, token_ids: Iterable[int]) -> np.ndarray:
        bits = np.zeros(self._vocab_size, bool)
        bits[list(token_ids)] = True
        return np.packbits(bits)

    @cached_property
    def blank(self) -> np.ndarray:
        return self._where(bytes.isspace)

    @cached_property
    def starting_blank(self) -> np.ndarray:
        return self._where(lambda data: data.decode(errors="ignore")[:1].isspace())

    def closing(self, begun: bytes, is_at_line_start: bool = True) -> np.ndarray:
        """The next token of the end marker, of which the text has `begun` so far."""
        if self._ends_on_own_line and not (begun or is_at_line_start):
            return self.longest_spelling(b"\n")
        return self.longest_spelling(self._end if self._end_is_a_token else self._end[len(begun) :])

    def _longest_spelling(self, text: bytes) -> np.ndarray:
        """The longest token that `text` starts with. A model would not know smaller pieces."""
        fitting = np.flatnonzero(np.unpackbits(self.spelling(text))).tolist()
        longest = max((len(self.bytes_of(token)) for token in fitting), default=0)
        return self.of(token for token in fitting if len(self.bytes_of(token)) == longest)

    def _spelling(self, text: bytes) -> np.ndarray:
        """The tokens that `text` starts with. Where an added token does, the model knows that."""
        added = [
            token
            for token, content in self._vocabulary.added.items()
            if token < self._vocab_size and text.startswith(content.encode())
        ]
        return self.of(added) if added else self._where(text.startswith)

    def _running_past_end(self, begun: bytes, has_gap: bool) -> np.ndarray:
        """The tokens that would complete the end marker and also begin the answer."""

        def runs_past(data: bytes) -> bool:
            after = (begun + data).partition(self._end)[2]
            return bool(after.strip() if has_gap else after)

        return self._where(runs_past)

    def _where(self, is_member: Callable[[bytes], bool]) -> np.ndarray:
        pieces = map(self.bytes_of, range(self._vocab_size))
        return self.of(token for token, data in enumerate(pieces) if data and is_member(data))


def allowed_by(grammar: "Grammar") -> np.ndarray:
    return ~np.frombuffer(grammar.banned, np.uint8)


def all_but(allowed: np.ndarray) -> bytes:
    if not allowed.any():
        raise ValueError("the tokenizer has no token for the next part of the thought's marker")
    return (~allowed).tobytes()
