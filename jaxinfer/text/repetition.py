"""Noticing that an output is caught in a loop."""

MIN_REPEATS = 4
MIN_SPAN = 48
# In any loop, at least this many final tokens also occur one cycle earlier.
_ECHO = MIN_SPAN - MIN_SPAN // MIN_REPEATS


class LoopDetector:
    """Watches a list that grows, and reads it only when asked."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids
        self._tokens = ""  # a character per token, for the speed of str's search

    def looping(self) -> bool:
        """Whether the tokens end in MIN_REPEATS or more whole cycles that span MIN_SPAN or more."""
        self._tokens += "".join(map(chr, self._token_ids[len(self._tokens) :]))
        tokens, size = self._tokens, len(self._tokens)
        if size < MIN_SPAN:
            return False
        ending, earliest = tokens[-_ECHO:], size - _ECHO - size // MIN_REPEATS
        cycle = 0
        while (found := tokens.rfind(ending, earliest, size - cycle - 1)) >= 0:
            cycle = size - _ECHO - found
            repeats = max(MIN_REPEATS, -(-MIN_SPAN // cycle))
            if tokens.endswith(tokens[-cycle:] * repeats):
                return True
        return False
