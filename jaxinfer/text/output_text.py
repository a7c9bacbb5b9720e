"""Incremental detokenizing of one output, with its stop strings and its thought."""

import codecs
from collections.abc import Container

from jaxinfer.config import SamplingParams
from jaxinfer.text.stop_strings import StopMatch, StopStrings
from jaxinfer.text.thought import Phase, Splitter
from jaxinfer.text.vocabulary import Vocabulary


class OutputText:
    """The text of one output, which grows a token at a time and is cut at a stop string.

    With `skip_special_tokens`, a special token is hidden: it is not in the shown text.
    """

    def __init__(
        self,
        vocabulary: Vocabulary | None,
        params: SamplingParams,
        thought: Splitter | None = None,
        answer_stops: list[str] | None = None,
        visible_ids: Container[int] = (),
    ) -> None:
        """`answer_stops` apply only outside the thought, and `visible_ids` are never hidden."""
        self._vocabulary = vocabulary
        self._params = params
        self._thought = thought
        self._visible_ids = visible_ids
        # Appending to a str would copy it, so that long outputs would slow every step.
        self._pieces: list[str] = []
        # Only text that is held back needs these two counts, so `extend` does not update them.
        self._num_chars = 0
        self._num_chars_taken = 0
        self._pending_bytes = b""  # the first bytes of a character
        self._after_added_token = False
        self._stops = StopStrings(params.stop) if params.stop else None
        self._answer_stops = StopStrings(answer_stops) if answer_stops else None
        self._answer_start: int | None = None
        self._holders = [part for part in (self._stops, self._answer_stops, thought) if part]
        self._plain_text = vocabulary.plain_text if vocabulary else {}

    def add(self, token: int, may_stop: bool = True) -> str | None:
        """Append a token, and return the stop string that it completes, if any."""
        piece, is_hidden = self._decode(token)
        if is_hidden and self._thought and self._thought.phase is Phase.THINKING:
            self._end_character()  # A budget can close the thought in the middle of one.
        offset = self._num_chars
        self._append(piece, is_hidden)
        match = self._stops and self._stops.find(piece, offset, is_hidden)
        if answer_match := self._find_answer_stop(piece, offset, is_hidden):
            match = match if match and match.start <= answer_match.start else answer_match
        if not (match and may_stop):
            return None
        included = match.stop if self._params.include_stop_str_in_output else ""
        self._pieces = ["".join(self._pieces)[: match.start - self._num_chars_taken], included]
        self._pending_bytes = b""
        return match.stop

    def extend(self, tokens: list[int]) -> None:
        """Append tokens that may be decoded at any later time: with no stop strings or thought."""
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
        self._end_character()
        if self._thought:
            self._thought.finish()
        self._holders = []

    def take_settled(self) -> str:
        """Return the text since the last call that no later token can take back or relabel."""
        text = "".join(self._pieces)
        self._pieces = []
        if starts := [start for part in self._holders if (start := part.held_from) is not None]:
            end = min(starts) - self._num_chars_taken
            self._pieces = [text[end:]]
            text = text[:end]
        self._num_chars_taken += len(text)
        return text

    def _append(self, piece: str, is_hidden: bool, num_tokens: int = 1) -> None:
        if not is_hidden:
            self._pieces.append(piece)
            self._num_chars += len(piece)
        if self._thought:
            self._thought.add(piece, is_hidden, num_tokens)

    def _end_character(self) -> None:
        """An unfinished character becomes U+FFFD, as the tokenizer decodes it."""
        self._append(self._pending_bytes.decode(errors="replace"), is_hidden=False, num_tokens=0)
        self._pending_bytes = b""

    def _find_answer_stop(self, piece: str, offset: int, is_hidden: bool) -> StopMatch | None:
        if not (self._answer_stops and self._thought) or self._thought.answer_start is None:
            return None
        start = self._thought.answer_start
        if start == self._answer_start:
            return self._answer_stops.find(piece, offset, is_hidden)
        # The answer may begin inside this piece, or in earlier ones that looked like a marker.
        self._answer_start = start
        shown = "".join(self._pieces)[start - self._num_chars_taken :]
        match = self._answer_stops.find(shown, start, is_hidden=False)
        return match or (self._answer_stops.find(piece, offset, True) if is_hidden else None)

    def _decode(self, token: int) -> tuple[str, bool]:
        """Return the text that a token adds, and whether the token is hidden."""
        if self._vocabulary is None:
            return "", False
        data = self._vocabulary.bytes_of(token)
        added = self._vocabulary.added.get(token)
        if added and self._after_added_token and not self._params.spaces_between_special_tokens:
            data = added.encode()
        self._after_added_token = added is not None
        may_hide = self._params.skip_special_tokens and token not in self._visible_ids
        if may_hide and token in self._vocabulary.special:
            return data.decode(errors="replace"), True
        data = self._pending_bytes + data
        piece, num_decoded = codecs.utf_8_decode(data, "replace", False)
        self._pending_bytes = data[num_decoded:]
        return piece, False
