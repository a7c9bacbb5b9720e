"""One sample's text, grown a token at a time and cut at a stop string."""

import codecs
import copy
from bisect import bisect_right
from typing import NamedTuple

from jaxinfer.config import SamplingParams
from jaxinfer.text.vocabulary import Vocabulary


class Match(NamedTuple):
    end: int  # in the newest piece
    start: int  # in the shown text
    stop: str


class OutputText:
    """Stops are sought in the text as shown, and in the text with its hidden special tokens."""

    def __init__(self, vocabulary: Vocabulary | None, params: SamplingParams) -> None:
        self._vocabulary = vocabulary
        self._params = params
        # Appending to a str would copy it, so that long outputs would slow every step.
        self._pieces: list[str] = []
        self._size = self._taken = 0  # in characters; these matter to stop strings alone
        self._unfinished = b""  # the first bytes of a character
        self._after_added_token = False
        self._tails = [_Tail(params.stop)] if params.stop else []
        self._plain = vocabulary.plain_text if vocabulary else {}

    def add(self, token: int, may_stop: bool = True) -> str | None:
        """Returns the stop string that this token completes, if any."""
        piece, hidden = self._decode(token)
        size, shown = self._size, "" if hidden else piece
        self._pieces.append(shown)
        self._size += len(shown)
        if not self._tails:
            return None
        match = self._find_stop(piece, size, hidden)
        if not (match and may_stop):
            return None
        included = match.stop if self._params.include_stop_str_in_output else ""
        self._pieces = ["".join(self._pieces)[: match.start - self._taken], included]
        self._unfinished = b""
        return match.stop

    def extend(self, tokens: list[int]) -> None:
        """For a text without stop strings, which can be decoded when it is wanted."""
        for token, piece in zip(tokens, map(self._plain.get, tokens), strict=True):
            if piece is None or self._unfinished or self._after_added_token:
                self.add(token)
            else:
                self._pieces.append(piece)

    def take_with(self, tokens: list[int]) -> str:
        """`extend` and then `take_settled`. A stream mostly brings one token that is whole text."""
        if len(tokens) == 1 and not (self._pieces or self._unfinished or self._after_added_token):
            piece = self._plain.get(tokens[0])
            if piece is not None:
                return piece
        self.extend(tokens)
        return self.take_settled()

    def finish(self) -> None:
        """An unfinished character becomes U+FFFD, as the tokenizer would decode it."""
        self._pieces.append(self._unfinished.decode(errors="replace"))
        self._tails = []

    def take_settled(self) -> str:
        """The text since the last call that no later stop string can take back."""
        text = "".join(self._pieces)
        if self._tails and (held := [at for tail in self._tails for at in tail.offsets[:1]]):
            end = min(held) - self._taken
            text, self._pieces = text[:end], [text[end:]]
        else:
            self._pieces = []
        self._taken += len(text)
        return text

    def _find_stop(self, piece: str, offset: int, hidden: bool) -> Match | None:
        as_shown = self._tails[0]
        if len(self._tails) == 1:
            if not hidden:
                return as_shown.extend(piece, offset, hidden)
            # The two texts are the same up to the first hidden token.
            self._tails.append(copy.copy(as_shown))
        match = self._tails[1].extend(piece, offset, hidden)
        shown_match = None if hidden else as_shown.extend(piece, offset, hidden)
        return min(filter(None, (match, shown_match)), default=None)

    def _decode(self, token: int) -> tuple[str, bool]:
        """Also returns whether the token is hidden."""
        if self._vocabulary is None:
            return "", False
        data, added = self._vocabulary.bytes_of(token), self._vocabulary.added.get(token)
        if added and self._after_added_token and not self._params.spaces_between_special_tokens:
            data = added.encode()
        self._after_added_token = added is not None
        if self._params.skip_special_tokens and token in self._vocabulary.special:
            return data.decode(errors="replace"), True
        data = self._unfinished + data
        piece, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return piece, False


class _Tail:
    """The newest piece of a text, and what before it could still be part of a stop string.

    A stop may contain a hidden token, but only whole: "user" does not match <|user|>.
    """

    def __init__(self, stops: list[str]) -> None:
        self._stops = tuple(sorted(stops))
        self._initials = {stop[0] for stop in stops}
        self._text = ""
        self.offsets: list[int] = []  # of each character in the shown text
        self._joined: list[bool] = []  # whether it continues a hidden token

    def extend(self, piece: str, offset: int, hidden: bool) -> Match | None:
        """Returns the first stop to end in this piece. The work follows the piece, not the tail."""
        if not piece or (not self._text and self._initials.isdisjoint(piece)):
            return None
        self._text += piece
        if hidden:
            self.offsets = self.offsets + [offset] * len(piece)
            self._joined = self._joined + [False] + [True] * (len(piece) - 1)
        else:
            self.offsets = [*self.offsets, *range(offset, offset + len(piece))]
            self._joined = self._joined + [False] * len(piece)
        match = self._first_match(len(piece), hidden)
        self._drop_settled()
        return match

    def _first_match(self, piece_length: int, hidden: bool) -> Match | None:
        text = self._text
        piece_start = len(text) - piece_length
        for end in range(len(text) if hidden else piece_start + 1, len(text) + 1):
            if not text.endswith(self._stops, 0, end):
                continue
            matches = [
                Match(end - piece_start, self.offsets[end - len(stop)], stop)
                for stop in self._stops
                if text.endswith(stop, 0, end) and not self._joined[end - len(stop)]
            ]
            if matches:
                return min(matches)
        return None

    def _drop_settled(self) -> None:
        """Keeps the longest ending that a stop string starts with."""
        start = 0
        while start < len(self._text) and not self._may_start_stop(start):
            start += 1
        if start:
            self._text = self._text[start:]
            self.offsets = self.offsets[start:]
            self._joined = self._joined[start:]

    def _may_start_stop(self, start: int) -> bool:
        if self._joined[start] or self._text[start] not in self._initials:
            return False
        # In sorted order, the stops that extend a text come straight after it.
        ending = self._text[start:]
        after = bisect_right(self._stops, ending)
        return after < len(self._stops) and self._stops[after].startswith(ending)
