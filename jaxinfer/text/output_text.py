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
        self._vocabulary = vocabulary
        self._params = params
        # Appending to a str would copy it, so that long outputs would slow every step.
        self._pieces: list[str] = []
        self._size = self._taken = 0  # in characters; these matter to stop strings alone
        self._unfinished = b""  # the first bytes of a character
        self._after_added_token = False
        self._tails = [_Tail(params.stop), _Tail(params.stop)] if params.stop else []
        self._plain = vocabulary.plain_text if vocabulary else {}

    def add(self, token: int, may_stop: bool = True) -> str | None:
        """Returns the stop string that this token completes, if any."""
        piece, hidden = self._decode(token)
        size, shown = self._size, "" if hidden else piece
        self._pieces.append(shown)
        self._size += len(shown)
        if not self._tails:
            return None
        as_shown, raw = self._tails
        matches = as_shown.extend(shown, size, False), raw.extend(piece, size, hidden)
        match = min(filter(None, matches), default=None)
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
