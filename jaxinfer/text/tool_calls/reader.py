"""Reading tool calls from an answer, whole or as it streams."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from jaxinfer.text.lark import any_marker
from jaxinfer.text.reasoning_formats import ReasoningFormat
from jaxinfer.text.thought import partial_match
from jaxinfer.text.tool_calls.formats import CallFormat
from jaxinfer.text.tool_calls.syntax import Call, Tool, expect, loosely
from jaxinfer.text.tool_calls.values import end_of_json

# After a marker, this shows that a call was begun, and that the marker is not just mentioned.
_BEGUN_CALL = re.compile(r"\s*+(?:\w[\w.-]*+)?(?:[\[({]|<(?!/))")
_NEXT_IN_LIST = re.compile(r"\s*+[;,]?\s*+(?:\{|[\w.-]++\()")


class _Block(NamedTuple):
    """Calls that stand together, with the text of those among them that cannot be returned."""

    calls: list[Call]
    rejected: str
    end: int


class CallReader:
    """Passes text on until a call may have begun, and keeps the rest until the end.

    It never looks inside a JSON answer or a broken call, since their strings may quote a call.
    """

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
        self._any_marker = any_marker(self._markers)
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

    def finish(self, follows_thought: bool = False) -> tuple[str, list[Call]]:
        """Returns the remaining text and the calls. Only a whole call of a known tool counts."""
        buffer = self._buffer
        calls, text, position = self._read_opening()
        while marker := self._any_marker.search(buffer, position):
            block = self._read_block(marker.start(), is_bare=False)
            end = block.end if block else self._end_of_text_at(marker)
            if block and block.calls:
                text += buffer[position : marker.start()].rstrip() + block.rejected
                calls += block.calls
            elif self._reasoning and marker[0] == self._reasoning.end and not follows_thought:
                # All that came before was a thought, though its start was not marked.
                text = buffer[:end]
                calls = []
            else:
                text += buffer[position:end]
            position = end
        rest = buffer[position:]
        return text + (rest if rest.strip() or not calls else ""), calls

    def _read_opening(self) -> _Block:
        """Reads the calls without a marker, or else passes over the JSON that opens the answer."""
        buffer = self._buffer
        start = len(buffer) - len(buffer.lstrip())
        is_bracketed = self._at_start and buffer.startswith(("[", "{"), start)
        if not is_bracketed or self._any_marker.match(buffer, start):
            return _Block([], "", 0)
        block = self._read_block(start, is_bare=True)
        if block and block.calls:
            return block
        end = max(end_of_json(buffer, start), block.end if block else 0)
        return _Block([], buffer[:end], end)

    def _end_of_text_at(self, marker: re.Match[str]) -> int:
        """Returns how far the text reaches that starts with a marker of no readable call."""
        buffer = self._buffer
        if not self._reasoning or marker[0] not in (self._reasoning.start, self._reasoning.end):
            is_broken = marker[0].endswith("[") or _BEGUN_CALL.match(buffer, marker.end())
            return len(buffer) if is_broken else marker.end()
        if not self._reasoning.opens_thought(buffer, marker.start()):
            return marker.end()
        # A call inside a later thought is only considered.
        end = buffer.find(self._reasoning.end, marker.end())
        return len(buffer) if end < 0 else end + len(self._reasoning.end)

    def _read_block(self, start: int, is_bare: bool) -> _Block | None:
        blocks = (self._read(form, start) for form in self._formats if is_bare != bool(form.marker))
        return next(filter(None, blocks), None)

    def _read(self, form: CallFormat, position: int) -> _Block | None:
        """Reads call by call, so that a list that is cut short keeps its whole calls."""
        text = self._buffer
        calls = []
        rejected = ""
        lead_in = loosely(form.begin + form.before)
        with suppress(ValueError, RecursionError):
            while True:
                start = expect(rf"{lead_in}\s*", text, position).end()
                call, end = form.syntax.read(text, start, self._tools)
                end = expect(f"(?:{loosely(form.after)})?", text, end).end()
                if self._can_return(call):
                    calls.append(call)
                else:
                    rejected += text[position:end]
                position = end
                lead_in = rf"\s*+[;,]?{loosely(form.before)}"
        if not (calls or rejected):
            return None
        end = expect(f"(?:{loosely(form.end)})?", text, position).end()
        if not form.before and _NEXT_IN_LIST.match(text, end):
            # The next call is broken, and has no marker of its own to say so.
            return _Block(calls, rejected + text[end:], len(text))
        return _Block(calls, rejected, end)

    def _can_return(self, call: Call) -> bool:
        try:
            # A client could not parse NaN, or send half of a surrogate pair back.
            json.dumps(call.arguments, allow_nan=False, ensure_ascii=False).encode()
        except ValueError:
            return False
        return call.name in self._tools and self._is_valid(call)
