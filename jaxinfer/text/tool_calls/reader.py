"""Reading tool calls from an answer, whole or as it streams."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from jaxinfer.text.reasoning_formats import ReasoningFormat
from jaxinfer.text.thought import partial_match
from jaxinfer.text.tool_calls.formats import CallFormat
from jaxinfer.text.tool_calls.syntax import Call, Tool, expect, loosely

# A marker that no call follows can cost a pass over the text, and a model may loop on one.
MAX_FALSE_MARKERS = 64


class CallReader:
    """Passes text on until a call may have begun, and keeps the rest until the end."""

    def __init__(
        self,
        formats: Sequence[CallFormat],
        tools: Mapping[str, Tool],
        is_valid: Callable[[Call], bool] = lambda _: True,
        reasoning: ReasoningFormat | None = None,
    ) -> None:
        self._formats = formats
        self._tools = tools
        self._is_valid = is_valid
        self._reasoning = reasoning
        self._markers = {form.marker for form in formats} - {""}
        if reasoning:
            self._markers |= {reasoning.start, reasoning.end}
        self._any_marker = re.compile("|".join(map(re.escape, self._markers)) or "(?!)")
        self._buffer = ""
        self._at_start = True
        self._is_holding = False

    def add(self, text: str) -> str:
        """Takes a delta, and returns the text that can now be sent as content."""
        self._buffer += text
        buffer = self._buffer
        self._is_holding |= self._at_start and buffer.lstrip().startswith(("[", "{"))
        if self._is_holding:
            return ""
        if marker := self._any_marker.search(buffer):
            self._is_holding = True
            end = marker.start()
        else:
            end = len(buffer) - max((partial_match(buffer, m) for m in self._markers), default=0)
        content = buffer[:end].rstrip()  # White space before a call is not content.
        self._buffer = buffer[len(content) :]
        self._at_start = self._at_start and not content
        return content

    def finish(self) -> tuple[str, list[Call]]:
        """Returns the remaining text and the calls. Only a whole call of a known tool counts."""
        buffer = self._buffer
        calls, position = self._read_any(0, is_bare=True) if self._at_start else ([], 0)
        text = ""
        false_markers = 0
        while false_markers < MAX_FALSE_MARKERS and (
            marker := self._any_marker.search(buffer, position)
        ):
            found, end = self._read_any(marker.start(), is_bare=False)
            if found:
                text += buffer[position : marker.start()].rstrip()
                calls += found
            elif self._reasoning and marker[0] == self._reasoning.end:
                # All that came before was a thought, though its start was not marked.
                end = marker.end()
                text = buffer[:end]
                calls = []
            else:
                end = self._end_of_text_at(marker)
                text += buffer[position:end]
                false_markers += 1
            position = end
        rest = buffer[position:]
        return text + (rest if rest.strip() or not calls else ""), calls

    def _end_of_text_at(self, marker: re.Match[str]) -> int:
        """A call inside a later thought is only considered, so the whole thought stays text."""
        if not (self._reasoning and marker[0] == self._reasoning.start):
            return marker.end()
        end = self._buffer.find(self._reasoning.end, marker.end())
        return len(self._buffer) if end < 0 else end + len(self._reasoning.end)

    def _read_any(self, start: int, is_bare: bool) -> tuple[list[Call], int]:
        for form in self._formats:
            if is_bare != bool(form.marker):
                calls, end = self._read(form, start)
                if calls:
                    return calls, end
        return [], start

    def _read(self, form: CallFormat, position: int) -> tuple[list[Call], int]:
        """Reads call by call, so that a list that is cut short keeps its whole calls."""
        text = self._buffer
        calls = []
        lead_in = loosely(form.begin + form.before)
        with suppress(ValueError, RecursionError):
            while True:
                start = expect(rf"{lead_in}\s*", text, position).end()
                call, end = form.syntax.read(text, start, self._tools)
                json.dumps(call.arguments, allow_nan=False)  # A client could not parse NaN.
                if call.name not in self._tools or not self._is_valid(call):
                    break
                calls.append(call)
                position = expect(f"(?:{loosely(form.after)})?", text, end).end()
                lead_in = rf"\s*+[;,]?{loosely(form.before)}"
        return calls, expect(f"(?:{loosely(form.end)})?", text, position).end()
