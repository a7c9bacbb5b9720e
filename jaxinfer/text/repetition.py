"""Detecting that an output is caught in a loop."""

import math

MIN_REPEATS = 4
MIN_SPAN = 48
# In any loop, at least this many final tokens also occur one cycle earlier.
_REPEATED_SUFFIX = MIN_SPAN - MIN_SPAN // MIN_REPEATS


class LoopDetector:
    """Looks for repetition at the end of a growing token list, which it reads only when asked."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids
        self._text = ""  # one character for each token, since str's search is fast

    def looping(self) -> bool:
        """Whether the tokens end in MIN_REPEATS or more whole cycles that span MIN_SPAN or more."""
        self._text += "".join(map(chr, self._token_ids[len(self._text) :]))
        text = self._text
        size = len(self._text)
        if size < MIN_SPAN:
            return False
        ending = text[-_REPEATED_SUFFIX:]
        earliest = size - _REPEATED_SUFFIX - size // MIN_REPEATS
        period = 0
        while (found := text.rfind(ending, earliest, size - period - 1)) >= 0:
            period = size - _REPEATED_SUFFIX - found
            repeats = max(MIN_REPEATS, math.ceil(MIN_SPAN / period))
            if text.endswith(text[-period:] * repeats):
                return True
        return False
