"""Following an output through its messages, and sorting their text into reasoning and answer."""

from typing import NamedTuple

from jaxinfer.outputs import CompletionOutput
from jaxinfer.text.harmony.markup import (
    CHANNEL,
    MESSAGE,
    MESSAGE_ENDS,
    ROLE,
    START,
    Part,
    body_after,
    may_begin_header,
)
from jaxinfer.text.harmony.prompt import PromptChannel
from jaxinfer.text.thought import Phase

_MARKERS = (START, CHANNEL, MESSAGE, *MESSAGE_ENDS)


class _Span(NamedTuple):
    """A stretch of the shown text, which lasts until the next one starts."""

    start: int
    part: Part
    separator: str = ""  # It goes before the span's text.


class Channels:
    """The `Splitter` of a Harmony turn.

    The reasoning is the analysis messages, with a line break between them. The answer is every
    other message. A call keeps its header there, since that names the tool.
    """

    reads_whole_output = True  # A thought or a call may follow a preamble.

    def __init__(self, prompt: PromptChannel) -> None:
        self.part = prompt.part
        self.header = prompt.header
        self.has_lead_in = prompt.part in (Part.HEADER, Part.THOUGHT)
        self._spans = [_Span(0, prompt.part)]
        self._length = 0
        self._header_start = 0  # The role is left out of it.
        self._body_start = 0
        self._has_thought = prompt.is_open
        self._has_answer = False
        self._num_tokens = 0
        self._num_reasoning_tokens = 0
        self._num_described = 0

    @property
    def phase(self) -> Phase:
        if self.part is Part.THOUGHT:
            return Phase.THINKING
        if self._has_answer:
            return Phase.ANSWER
        return Phase.GAP if self._has_thought else Phase.UNDECIDED

    @property
    def held_from(self) -> int | None:
        return self._header_start if self.part is Part.HEADER else None

    @property
    def answer_start(self) -> int | None:
        return self._body_start if self.part in (Part.PREAMBLE, Part.FINAL) else None

    def add(self, piece: str, is_hidden: bool, num_tokens: int = 1) -> None:
        """A marker is always one token, so text that only spells one stays text."""
        self._num_tokens += num_tokens
        if self.part is Part.THOUGHT:
            self._num_reasoning_tokens = self._num_tokens
        # The remains of an unfinished character may precede a marker.
        marker = piece[piece.rindex("<|") :] if piece.endswith(_MARKERS) else ""
        if text := piece.removesuffix(marker):
            self._add_text(text, is_hidden)
        if marker:
            self._add_marker(marker, is_hidden)

    def finish(self) -> None:
        """A header that is cut short belongs to neither part, so there is nothing to settle."""

    def describe(self, delta: CompletionOutput) -> None:
        first = self._num_described
        self._num_described += len(delta.text)
        reasoning = ""
        answer = ""
        ends = [span.start for span in self._spans[1:]] + [self._length]
        for span, end in zip(self._spans, ends, strict=True):
            text = delta.text[max(0, span.start - first) : max(0, end - first)]
            if text and span.part is Part.THOUGHT:
                reasoning += span.separator * (span.start >= first) + text
            elif span.part is not Part.HEADER:
                answer += text
        while len(self._spans) > 1 and self._spans[1].start <= self._num_described:
            del self._spans[0]
        delta.answer = answer
        if self._has_thought:
            delta.reasoning = reasoning
            delta.num_reasoning_tokens = self._num_reasoning_tokens
            delta.reasoning_is_open = self.part is Part.THOUGHT

    def _add_text(self, text: str, is_hidden: bool) -> None:
        self._length += 0 if is_hidden else len(text)
        if self.part is not Part.HEADER:
            self._has_answer |= self.part is not Part.THOUGHT
            return
        self._extend_header(text)
        is_past_role = not ROLE.startswith(self.header)
        if is_past_role and not may_begin_header(self.header.removeprefix(ROLE)):
            self._begin_body(Part.FINAL, self._header_start)
            self._has_answer = True

    def _add_marker(self, marker: str, is_hidden: bool) -> None:
        # A model sometimes begins a header without ending the message before it.
        if marker in (START, *MESSAGE_ENDS) or (marker == CHANNEL and self.part is not Part.HEADER):
            self._begin_header(ROLE if marker == CHANNEL else "")
        self._length += 0 if is_hidden else len(marker)
        if self.part is not Part.HEADER:
            return
        self._extend_header("" if marker in MESSAGE_ENDS else marker)
        if marker == MESSAGE:
            part = body_after(self.header)
            self._begin_body(part, self._header_start if part is Part.CALL else self._length)

    def _begin_header(self, header: str) -> None:
        self.part = Part.HEADER
        self.header = header
        self._header_start = self._length
        self._spans.append(_Span(self._length, Part.HEADER))

    def _extend_header(self, text: str) -> None:
        self.header += text
        if ROLE.startswith(self.header):
            self._header_start = self._length

    def _begin_body(self, part: Part, start: int) -> None:
        is_later_thought = part is Part.THOUGHT and self._has_thought
        self._spans.append(_Span(start, part, "\n" if is_later_thought else ""))
        self.part = part
        self._body_start = start
        if part is Part.THOUGHT:
            self._has_thought = True
            self._num_reasoning_tokens = self._num_tokens
