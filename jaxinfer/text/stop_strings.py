"""Finding stop strings in a text that grows a token at a time."""

import copy
from bisect import bisect_right
from typing import NamedTuple


class StopMatch(NamedTuple):
    """A stop string that was found. Matches sort by where they end, and then where they start."""

    end: int  # in the newest piece
    start: int  # in the shown text
    stop: str


class StopStrings:
    """Seeks stop strings both in the shown text and in the text with its hidden tokens."""

    def __init__(self, stops: list[str]) -> None:
        self._matchers = [_StopMatcher(stops)]

    @property
    def held_from(self) -> int | None:
        """The offset from which the shown text could still become a stop string."""
        starts = [matcher.offsets[0] for matcher in self._matchers if matcher.offsets]
        return min(starts) if starts else None

    def find(self, piece: str, offset: int, is_hidden: bool) -> StopMatch | None:
        """Takes the text's next piece, and returns the first stop string that ends in it."""
        shown_matcher = self._matchers[0]
        if len(self._matchers) == 1:
            if not is_hidden:
                return shown_matcher.extend(piece, offset, is_hidden)
            # The two texts are the same up to the first hidden token.
            self._matchers.append(copy.copy(shown_matcher))
        match = self._matchers[1].extend(piece, offset, is_hidden)
        shown_match = None if is_hidden else shown_matcher.extend(piece, offset, is_hidden)
        return min(filter(None, (match, shown_match)), default=None)


class _StopMatcher:
    """Finds stop strings in a growing text, and keeps only the end that could start one.

    A stop may contain a hidden token, but only whole: "user" does not match <|user|>.
    """

    def __init__(self, stops: list[str]) -> None:
        self._stops = tuple(sorted(stops))
        self._first_chars = {stop[0] for stop in stops}
        self._text = ""
        self.offsets: list[int] = []  # each character's position in the shown text
        # For each character, whether it is in a hidden token and not the first of it.
        self._inside_hidden_token: list[bool] = []

    def extend(self, piece: str, offset: int, is_hidden: bool) -> StopMatch | None:
        """Return the first stop that ends in this piece. The cost grows only with the piece."""
        if not piece or (not self._text and self._first_chars.isdisjoint(piece)):
            return None
        self._text += piece
        if is_hidden:
            self.offsets = self.offsets + [offset] * len(piece)
            self._inside_hidden_token = (
                self._inside_hidden_token + [False] + [True] * (len(piece) - 1)
            )
        else:
            self.offsets = [*self.offsets, *range(offset, offset + len(piece))]
            self._inside_hidden_token = self._inside_hidden_token + [False] * len(piece)
        match = self._first_match(len(piece), is_hidden)
        self._drop_settled()
        return match

    def _first_match(self, piece_length: int, is_hidden: bool) -> StopMatch | None:
        text = self._text
        piece_start = len(text) - piece_length
        for end in range(len(text) if is_hidden else piece_start + 1, len(text) + 1):
            if not text.endswith(self._stops, 0, end):
                continue
            matches = [
                StopMatch(end - piece_start, self.offsets[end - len(stop)], stop)
                for stop in self._stops
                if text.endswith(stop, 0, end) and not self._inside_hidden_token[end - len(stop)]
            ]
            if matches:
                return min(matches)
        return None

    def _drop_settled(self) -> None:
        """Keep the longest ending that a stop string starts with."""
        start = 0
        while start < len(self._text) and not self._may_start_stop(start):
            start += 1
        if start:
            self._text = self._text[start:]
            self.offsets = self.offsets[start:]
            self._inside_hidden_token = self._inside_hidden_token[start:]

    def _may_start_stop(self, start: int) -> bool:
        if self._inside_hidden_token[start] or self._text[start] not in self._first_chars:
            return False
        # In sorted order, the stops that extend a text come straight after it.
        ending = self._text[start:]
        after = bisect_right(self._stops, ending)
        return after < len(self._stops) and self._stops[after].startswith(ending)
