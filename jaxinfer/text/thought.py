"""Following an output through its thought, and splitting its text into reasoning and answer."""

from enum import Enum, auto
from typing import Protocol

from jaxinfer.outputs import CompletionOutput
from jaxinfer.text.prompt_thought import PromptThought

# More white space than this, before a thought or after it, is taken for the answer. An output of
# nothing else would otherwise escape the answer's stops and its limit.
MAX_BLANK_CHARACTERS = 16


class Phase(Enum):
    """An output goes down this list, though it may go from the first straight to the last."""

    UNDECIDED = auto()  # So far it could be the start marker.
    THINKING = auto()
    GAP = auto()  # The thought has ended, and only white space has followed.
    ANSWER = auto()


class Splitter(Protocol):
    """Splits one output's text into reasoning and answer, as the text grows.

    Offsets are those of the shown text, in which a hidden special token takes no room.
    """

    reads_whole_output: bool  # Otherwise it needs no token after the answer's first.

    @property
    def phase(self) -> Phase: ...

    @property
    def has_lead_in(self) -> bool:
        """Whether tokens that are not part of the answer come before it."""

    @property
    def held_from(self) -> int | None:
        """The offset from which it is not yet known where the text belongs."""

    @property
    def answer_start(self) -> int | None:
        """The offset from which the answer's stop strings apply, or None while they do not."""

    def add(self, piece: str, is_hidden: bool, num_tokens: int = 1) -> None:
        """Takes the text of the next token."""

    def finish(self) -> None: ...

    def describe(self, delta: CompletionOutput) -> None:
        """Takes a delta with the next stretch of settled text, and splits that text."""


class Thought:
    """The `Splitter` for a thought between two markers.

    Only a thought that opens the output counts. Later markers are text of the answer.
    """

    reads_whole_output = False

    def __init__(self, prompt: PromptThought, has_gap: bool) -> None:
        """Without `has_gap`, white space after the thought belongs to the answer."""
        self._form = prompt.form
        self.has_gap = has_gap
        self.phase = Phase.THINKING if prompt.is_open else Phase.UNDECIDED
        self.exists = prompt.is_open
        self.pending = ""  # The text that later tokens will show to be a marker or not.
        self._offsets: list[int] = []  # One for each character of `pending`.
        self._length = 0
        # A thought that is continued keeps the space between its old words and its new ones.
        self._reasoning_start = 0 if prompt.has_text else None
        self._reasoning_end = 0
        self.answer_start: int | None = None
        self._num_tokens = 0  # Up to the one that ends the thought.
        self._num_described = 0

    @property
    def has_lead_in(self) -> bool:
        return self.exists

    @property
    def held_from(self) -> int | None:
        if self.phase is Phase.ANSWER:
            return None
        if self.phase is Phase.THINKING and self._reasoning_start is not None:
            return self._reasoning_end  # White space belongs to the thought only if more follows.
        return self._offsets[0] if self._offsets else None

    def add(self, piece: str, is_hidden: bool, num_tokens: int = 1) -> None:
        if self.phase is Phase.ANSWER:
            return
        if self.phase is not Phase.GAP:
            self._num_tokens += num_tokens
        start = self._length
        self.pending += piece
        if is_hidden:
            self._offsets += [start] * len(piece)
        else:
            self._length += len(piece)
            self._offsets += range(start, self._length)
        if self.phase is Phase.UNDECIDED:
            self._look_for_start()
        if self.phase is Phase.THINKING:
            self._look_for_end()
        if self.phase is Phase.GAP:
            self._look_for_answer()

    def finish(self) -> None:
        """Part of a marker at the very end is ordinary text."""
        if self.phase is Phase.UNDECIDED:
            self._begin_answer(0)
        elif self.phase is Phase.THINKING:
            self._extend_reasoning(len(self.pending))

    def describe(self, delta: CompletionOutput) -> None:
        first = self._num_described
        self._num_described += len(delta.text)
        if not self.exists:
            return
        delta.num_reasoning_tokens = self._num_tokens
        delta.reasoning_is_open = self.phase is Phase.THINKING
        delta.reasoning = ""
        delta.answer = ""
        if self._reasoning_start is not None:
            start = max(0, self._reasoning_start - first)
            delta.reasoning = delta.text[start : max(0, self._reasoning_end - first)]
        if self.answer_start is not None:
            delta.answer = delta.text[max(0, self.answer_start - first) :]

    def _look_for_start(self) -> None:
        text = self.pending.lstrip()
        num_blank = len(self.pending) - len(text)
        marker = self._form.start
        if text.startswith(marker):
            self._drop(num_blank + len(marker))
            self.phase = Phase.THINKING
            self.exists = True
        elif not marker.startswith(text) or num_blank > MAX_BLANK_CHARACTERS:
            self._begin_answer(0)

    def _look_for_end(self) -> None:
        marker = self._form.end
        found = self.pending.find(marker)
        if found < 0:
            self._extend_reasoning(len(self.pending) - partial_match(self.pending, marker))
            return
        self._extend_reasoning(found)
        self._drop(len(marker))
        self.phase = Phase.GAP

    def _look_for_answer(self) -> None:
        num_blank = len(self.pending) - len(self.pending.lstrip()) if self.has_gap else 0
        if num_blank < len(self.pending) or num_blank > MAX_BLANK_CHARACTERS:
            self._begin_answer(num_blank)

    def _extend_reasoning(self, count: int) -> None:
        """Moves so many pending characters into the thought, which is stripped at both ends."""
        text = self.pending[:count]
        if end := len(text.rstrip()):
            if self._reasoning_start is None:
                self._reasoning_start = self._offset_of(len(text) - len(text.lstrip()))
            self._reasoning_end = self._offset_of(end)
        self._drop(count)

    def _begin_answer(self, index: int) -> None:
        self.answer_start = self._offset_of(index)
        self._drop(len(self.pending))
        self.phase = Phase.ANSWER

    def _offset_of(self, index: int) -> int:
        return self._offsets[index] if index < len(self._offsets) else self._length

    def _drop(self, count: int) -> None:
        self.pending = self.pending[count:]
        del self._offsets[:count]


def partial_match(text: str, marker: str) -> int:
    """Returns the length of the longest end of `text` that is a proper start of `marker`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) - start if start >= 0 else 0
