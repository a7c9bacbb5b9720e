"""Noticing that an output is caught in a loop."""

MIN_REPEATS = 4
MIN_SPAN = 48
# In any loop, at least this many final tokens also occur one cycle earlier.
_ECHO = MIN_SPAN - MIN_SPAN // MIN_REPEATS


class LoopDetector:
    def __init__(self) -> None:
        self._tokens = ""  # a character per token, for the speed of str's search

    def add(self, token: int) -> None:
        self._tokens += chr(token)

    def looping(self) -> bool:
        """Whether the tokens end in MIN_REPEATS or more whole cycles that span MIN_SPAN or more."""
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
