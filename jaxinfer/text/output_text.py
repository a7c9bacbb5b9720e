"""Incremental detokenizing of one output, with its stop strings."""

import codecs
import copy
from bisect import bisect_right
from typing import NamedTuple

from jaxinfer.config import SamplingParams
from jaxinfer.text.vocabulary import Vocabulary


class StopMatch(NamedTuple):
    """A stop string that was found. Matches sort by where they end, and then where they start."""

    end: int  # in the newest piece
    start: int  # in the shown text
    stop: str


class OutputText:
    """The text of one output, which grows a token at a time and is cut at a stop string.

    With `skip_special_tokens`, a special token is hidden: it is not in the shown text. Stop strings
    are sought both in the shown text and in the text with its hidden tokens.
    """

    def __init__(self, vocabulary: Vocabulary | None, params: SamplingParams) -> None:
        self._vocabulary = vocabulary
        self._params = params
        # Appending to a str would copy it, so that long outputs would slow every step.
        self._pieces: list[str] = []
        # Only stop strings need these two counts, so the paths without any do not update them.
        self._num_chars = 0
        self._num_chars_taken = 0
        self._pending_bytes = b""  # the first bytes of a character
        self._after_added_token = False
        self._matchers = [_StopMatcher(params.stop)] if params.stop else []
        self._plain_text = vocabulary.plain_text if vocabulary else {}

    def add(self, token: int, may_stop: bool = True) -> str | None:
        """Append a token, and return the stop string that it completes, if any."""
        piece, is_hidden = self._decode(token)
        offset = self._num_chars
        shown = "" if is_hidden else piece
        self._pieces.append(shown)
        self._num_chars += len(shown)
        if not self._matchers:
            return None
        match = self._find_stop(piece, offset, is_hidden)
        if not (match and may_stop):
            return None
        included = match.stop if self._params.include_stop_str_in_output else ""
        self._pieces = ["".join(self._pieces)[: match.start - self._num_chars_taken], included]
        self._pending_bytes = b""
        return match.stop

    def extend(self, tokens: list[int]) -> None:
        """Append tokens to a text without stop strings, which may be decoded at any later time."""
        for token, piece in zip(tokens, map(self._plain_text.get, tokens), strict=True):
            if piece is None or self._pending_bytes or self._after_added_token:
                self.add(token)
            else:
                self._pieces.append(piece)

    def extend_and_take(self, tokens: list[int]) -> str:
        """Do `extend` and then `take_settled`, with a fast path for one token of plain text."""
        if len(tokens) == 1 and not (
            self._pieces or self._pending_bytes or self._after_added_token
        ):
            piece = self._plain_text.get(tokens[0])
            if piece is not None:
                return piece
        self.extend(tokens)
        return self.take_settled()

    def finish(self) -> None:
        """End the text. An unfinished character becomes U+FFFD, as the tokenizer decodes it."""
        self._pieces.append(self._pending_bytes.decode(errors="replace"))
        self._matchers = []

    def take_settled(self) -> str:
        """Return the text since the last call that no later stop string can take back."""
        text = "".join(self._pieces)
        self._pieces = []
        if self._matchers:
            held_from = [matcher.offsets[0] for matcher in self._matchers if matcher.offsets]
            if held_from:
                end = min(held_from) - self._num_chars_taken
                self._pieces = [text[end:]]
                text = text[:end]
        self._num_chars_taken += len(text)
        return text

    def _find_stop(self, piece: str, offset: int, is_hidden: bool) -> StopMatch | None:
        shown_matcher = self._matchers[0]
        if len(self._matchers) == 1:
            if not is_hidden:
                return shown_matcher.extend(piece, offset, is_hidden)
            # The two texts are the same up to the first hidden token.
            self._matchers.append(copy.copy(shown_matcher))
        match = self._matchers[1].extend(piece, offset, is_hidden)
        shown_match = None if is_hidden else shown_matcher.extend(piece, offset, is_hidden)
        return min(filter(None, (match, shown_match)), default=None)

    def _decode(self, token: int) -> tuple[str, bool]:
        """Return the text that a token adds, and whether the token is hidden."""
        if self._vocabulary is None:
            return "", False
        data = self._vocabulary.bytes_of(token)
        added = self._vocabulary.added.get(token)
        if added and self._after_added_token and not self._params.spaces_between_special_tokens:
            data = added.encode()
        self._after_added_token = added is not None
        if self._params.skip_special_tokens and token in self._vocabulary.special:
            return data.decode(errors="replace"), True
        data = self._pending_bytes + data
        piece, num_decoded = codecs.utf_8_decode(data, "replace", False)
        self._pending_bytes = data[num_decoded:]
        return piece, False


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
