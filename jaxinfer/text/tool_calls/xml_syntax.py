"""Calls whose arguments stand between tags, where a string has no quotes and no escapes."""

import json
import re
from collections.abc import Mapping

from jaxinfer.text.lark import Lark, literal
from jaxinfer.text.tool_calls.schemas import Argument, listed_arguments
from jaxinfer.text.tool_calls.syntax import NAME, Call, Inexpressible, Tool, expect, plain_name
from jaxinfer.text.tool_calls.unquoted import Text, read_unquoted, text_allowed_by, write_unquoted
from jaxinfer.text.tool_calls.values import end_of_json

_END = "</parameter>"
_OPENING = re.compile(r"\s*<parameter=([^>\n]+)>\n?")
# A value may mention the closing tag, so that counts only where another tag of a call follows.
_TAG = re.compile(
    rf"(?P<opening><parameter=[^>\n]{{1,256}}>)|{_END}(?=\s*(?:<parameter=|</function>))"
)


class XmlParameters:
    """`<function=add><parameter=x>1</parameter></function>`, with line breaks between the parts."""

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[Call, int]:
        head = expect(f"<function=({NAME})>", text, start)
        schema = tools[head[1]].parameters if head[1] in tools else {}
        arguments = {}
        position = head.end()
        while opening := _OPENING.match(text, position):
            end = _end_of_value(text, opening.end())
            value = text[opening.end() : end].removesuffix("\n")
            arguments[opening[1]] = read_unquoted(value, opening[1], schema)
            position = end + len(_END)
        return Call(head[1], arguments), expect(r"\s*</function>", text, position).end()

    def write(self, call: Call) -> str:
        parameters = "".join(
            f"<parameter={name}>\n{write_unquoted(value)}\n{_END}\n"
            for name, value in call.arguments.items()
        )
        return f"<function={call.name}>\n{parameters}</function>"

    def force(self, tool: Tool, lark: Lark) -> str:
        parameters = [
            (_force_parameter(argument, tool.is_strict, lark), argument.is_required)
            for argument in listed_arguments(tool)
        ]
        opening = literal(f"<function={plain_name(tool.name)}>\n")
        return f'{opening} {lark.in_order(parameters, "")} "</function>"'


def _end_of_value(text: str, start: int) -> int:
    """A value may itself quote a call, or be JSON whose strings have tags."""
    if text.startswith(("[", "{"), start):
        end = end_of_json(text, start)
        if text.startswith(f"\n{_END}", end) and _is_json(text[start:end]):
            return end + 1
    depth = 1
    for tag in _TAG.finditer(text, start):
        depth += 1 if tag["opening"] else -1
        if not depth:
            return tag.start()
    raise ValueError("a parameter is not closed")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _force_parameter(argument: Argument, is_strict: bool, lark: Lark) -> str:
    opening = literal(f"<parameter={plain_name(argument.name)}>\n")
    closing = f"\n{_END}\n"
    match text_allowed_by(argument.schema):
        case Text.NONE:
            return f"{opening} {lark.json(argument.schema, is_strict)} {literal(closing)}"
        case Text.ANY:
            return f'{opening} {lark.text_until(_END)} "\\n"'
        case list(values):
            texts = [write_unquoted(value) + closing for value in values]
            return f"{opening} ({' | '.join(map(literal, texts))})"
    raise Inexpressible
