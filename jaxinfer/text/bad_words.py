"""`bad_words` and `allowed_token_ids`, as masks with a bit for each banned token."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from jaxinfer.text.tokenizer import Tokenizer


class TokenBans:
    """As in vLLM, a word is the tokens that it is encoded as, with and without a space before it.

    The last of them is banned wherever the output ends with the others.
    """

    def __init__(
        self,
        allowed_ids: Sequence[int] | None,
        words: Iterable[str],
        tokenizer: Tokenizer | None,
        vocab_size: int,
    ) -> None:
        self._vocab_size = vocab_size
        endings: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for word in words:
            for spelling in _spellings(word):
                assert tokenizer
                tokens = tokenizer.encode(spelling, add_special_tokens=False)
                if tokens and tokens[-1] < vocab_size:
                    endings[tuple(tokens[:-1])].add(tokens[-1])
        is_banned = self._flags(endings.pop((), ()))
        if allowed_ids:
            is_banned |= ~self._flags(allowed_ids)
        self.always: bytes | None = np.packbits(is_banned).tobytes() if is_banned.any() else None
        self._endings = dict(endings)
        self._lengths = {len(start) for start in endings}

    @property
    def depends_on_output(self) -> bool:
        return bool(self._endings)

    def after(self, output: list[int], mask: bytes | None) -> bytes | None:
        """Adds to `mask` what this output may not go on with."""
        starts = (tuple(output[-length:]) for length in self._lengths)
        tokens = [token for start in starts for token in self._endings.get(start, ())]
        if not tokens:
            return mask
        banned = np.packbits(self._flags(tokens))
        return (banned if mask is None else banned | np.frombuffer(mask, np.uint8)).tobytes()

    def _flags(self, tokens: Iterable[int]) -> np.ndarray:
        flags = np.zeros(self._vocab_size, bool)
        flags[list(tokens)] = True
        return flags


def _spellings(word: str) -> set[str]:
    """White space alone, such as a newline, is banned as it is."""
    bare = word.lstrip()
    return {bare, f" {bare}"} if bare else {word}
