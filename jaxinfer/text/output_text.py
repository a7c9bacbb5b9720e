"""One sample's text, grown a token at a time and cut at a stop string."""

import codecs
import re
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
        self.text = ""
        self._vocabulary = vocabulary
        self._params = params
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._after_added_token = False
        self._shown, self._raw = _Tail(params.stop), _Tail(params.stop)

    def add(self, token: int, may_stop: bool = True) -> str | None:
        """Returns the stop string that this token completes, if any."""
        if self._vocabulary is None:
            return None
        data, added = self._vocabulary.bytes_of(token), self._vocabulary.added.get(token)
        if added and self._after_added_token and not self._params.spaces_between_special_tokens:
            data = added.encode()
        self._after_added_token = added is not None

        hidden = self._params.skip_special_tokens and token in self._vocabulary.special
        piece = data.decode(errors="replace") if hidden else self._utf8.decode(data)
        size, shown = len(self.text), "" if hidden else piece
        self.text += shown
        if not self._params.stop:
            return None
        matches = self._shown.extend(shown, size, False), self._raw.extend(piece, size, hidden)
        match = min(filter(None, matches), default=None)
        if not (match and may_stop):
            return None
        included = match.stop if self._params.include_stop_str_in_output else ""
        self.text = self.text[: match.start] + included
        self._utf8.reset()
        return match.stop

    def finish(self) -> None:
        """An unfinished character becomes U+FFFD, as the tokenizer would decode it."""
        self.text += self._utf8.decode(b"", final=True)

    def settled_size(self) -> int:
        """How much of the text no later stop string can take back."""
        return min(self._shown.offsets[:1] + self._raw.offsets[:1], default=len(self.text))


class _Tail:
    """The newest piece of a text, and what before it could still be part of a stop string.

    A stop may contain a hidden token, but only whole: "user" does not match <|user|>.
    """

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._initials = re.compile("|".join({re.escape(stop[0]) for stop in stops}))
        self._text = ""
        self.offsets: list[int] = []  # of each character in the shown text
        self._joined: list[bool] = []  # whether it continues a hidden token

    def extend(self, piece: str, offset: int, hidden: bool) -> Match | None:
        """Returns the first stop to end in this piece."""
        old = len(self._text)
        if not old and not self._initials.search(piece):
            return None
        text = self._text + piece
        offsets = self.offsets + [offset + (0 if hidden else n) for n in range(len(piece))]
        joined = self._joined + [hidden and n > 0 for n in range(len(piece))]

        matches, keep_from = [], len(text)
        for at in (found.start() for found in self._initials.finditer(text)):
            for stop in () if joined[at] else self._stops:
                end = at + len(stop)
                if end > len(text):
                    if at < keep_from and stop.startswith(text[at:]):
                        keep_from = at
                elif end > old and text.startswith(stop, at) and not any(joined[end : end + 1]):
                    matches.append(Match(end - old, offsets[at], stop))
        self._text, self.offsets, self._joined = (
            text[keep_from:], offsets[keep_from:], joined[keep_from:]
        )  # fmt: skip
        return min(matches, default=None)
