"""The grammar that makes a model call a tool, in the format that it was trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxinfer.text.lark import Lark
from jaxinfer.text.tool_calls.formats import PLAIN_JSON, CallFormat
from jaxinfer.text.tool_calls.syntax import Inexpressible, Json, Tool


class ForcedCalls(NamedTuple):
    tools: Sequence[Tool]
    are_parallel: bool
    answer_schema: Json | None = None  # If it is given, the model may write this JSON instead.
    whitespace_pattern: str | None = None

    def grammar(self, form: CallFormat, marker_ids: Mapping[str, int]) -> str:
        """Valid arguments matter more than the model's habits, so plain JSON is the last resort."""
        try:
            return self._grammar_in(form, marker_ids)
        except Inexpressible:
            header = form.text_header
            plain = replace(PLAIN_JSON, begin=header, text_header=header)
            return self._grammar_in(plain, marker_ids)

    def _grammar_in(self, form: CallFormat, marker_ids: Mapping[str, int]) -> str:
        lark = Lark(marker_ids, self.whitespace_pattern)
        any_tool = lark.rule(" | ".join(form.syntax.force(tool, lark) for tool in self.tools))
        call = lark.rule(f"{lark.markup(form.before)} {any_tool} {lark.markup(form.after)}")
        may_repeat = self.are_parallel and not form.ends_turn
        more = f"({lark.markup(form.separator)} {call})*" if may_repeat else ""
        start = f"{lark.markup(form.begin)} {call} {more} {lark.markup(form.end)}"
        if self.answer_schema is not None:
            start += f" | {lark.markup(form.text_header)} {lark.json(self.answer_schema)}"
        return lark.source(start)
