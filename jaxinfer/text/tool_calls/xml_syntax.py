"""Calls whose arguments stand between tags, where a string has no quotes and no escapes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxinfer.text.lark import Lark, literal
from jaxinfer.text.tool_calls.schemas import (
    ANNOTATIONS,
    Argument,
    branches,
    listed_arguments,
    listed_values,
    type_name,
    types_of,
)
from jaxinfer.text.tool_calls.syntax import (
    NAME,
    Call,
    Inexpressible,
    Json,
    Tool,
    expect,
    plain_name,
)
from jaxinfer.text.tool_calls.values import as_json, end_of_json, read_whole

_END = "</parameter>"
_OPENING = re.compile(r"\s*<parameter=([^>\n]+)>\n?")
# A value may mention the closing tag, so that counts only where another tag of a call follows.
_TAG = re.compile(
    rf"(?P<opening><parameter=[^>\n]{{1,256}}>)|{_END}(?=\s*(?:<parameter=|</function>))"
)
# Any other keyword would put a condition on text without quotes, which `%json` cannot check.
_TEXT_KEYWORDS = {
    *ANNOTATIONS,
    *("type", "enum", "const", "anyOf", "$ref", "$defs", "definitions", "x-guidance"),
}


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
            arguments[opening[1]] = _typed(value, opening[1], schema)
            position = end + len(_END)
        return Call(head[1], arguments), expect(r"\s*</function>", text, position).end()

    def write(self, call: Call) -> str:
        parameters = "".join(
            f"<parameter={name}>\n{_bare(value)}\n{_END}\n"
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


def _typed(text: str, name: str, root: Json) -> Any:
    """Only the schema can tell the number 7 from the string "7"."""
    properties = root.get("properties")
    alternatives = branches(properties.get(name) if isinstance(properties, dict) else None, root)
    if any(text in (listed_values(branch) or ()) for branch in alternatives):
        return text
    try:
        value = read_whole(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    kind = type_name(value)
    fitting = {kind, "number"} if kind in ("integer", "number") else {kind}
    if kind == "number" and value.is_integer():
        fitting.add("integer")
    is_allowed = any(types is None or types & fitting for types in map(types_of, alternatives))
    return value if is_allowed and kind != "string" else text


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _force_parameter(argument: Argument, is_strict: bool, lark: Lark) -> str:
    opening = literal(f"<parameter={plain_name(argument.name)}>\n")
    closing = literal(f"\n{_END}\n")
    alternatives = branches(argument.schema, argument.schema)
    if all("string" not in (types_of(branch) or {"string"}) for branch in alternatives):
        return f"{opening} {lark.json(argument.schema, is_strict)} {closing}"
    if not all(schema.keys() <= _TEXT_KEYWORDS for schema in (argument.schema, *alternatives)):
        raise Inexpressible
    listed = [
        [None] if types_of(branch) == {"null"} else listed_values(branch) for branch in alternatives
    ]
    if all(listed):
        texts = [f"{_bare(value)}\n{_END}\n" for values in listed for value in values or ()]
        return f"{opening} ({' | '.join(map(literal, texts))})"
    if all((types_of(branch) or {"any"}) <= {"string", "null"} for branch in alternatives):
        return f'{opening} {lark.text_until(_END)} "\\n"'
    raise Inexpressible
