"""Calls whose arguments stand between tags, where a string has no quotes and no escapes."""

import re
from collections.abc import Mapping
from typing import Any

from jaxinfer.text.tool_calls.lark import Lark, literal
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
from jaxinfer.text.tool_calls.values import as_json, read_whole

_END = "</parameter>"
# A value may mention the closing tag, so it ends only where another tag of the call follows.
_PARAMETER = re.compile(
    rf"\s*<parameter=([^>\n]+)>\n?(.*?)\n?{_END}(?=\s*(?:<parameter=|</function>))", re.DOTALL
)


class XmlParameters:
    """`<function=add><parameter=x>1</parameter></function>`, with line breaks between the parts."""

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[Call, int]:
        head = expect(f"<function=({NAME})>", text, start)
        schema = tools[head[1]].parameters if head[1] in tools else {}
        arguments = {}
        position = head.end()
        while parameter := _PARAMETER.match(text, position):
            name, value = parameter.groups()
            arguments[name] = _typed(value, name, schema)
            position = parameter.end()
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


def _typed(text: str, name: str, root: Json) -> Any:
    """Only the schema can tell the number 7 from the string "7"."""
    properties = root.get("properties")
    alternatives = branches(properties.get(name) if isinstance(properties, dict) else None, root)
    if any(text in (listed_values(branch) or ()) for branch in alternatives):
        return text
    try:
        value = read_whole(text)
    except (ValueError, RecursionError):
        return text
    types = list(map(types_of, alternatives))
    if None in types:
        return text if isinstance(value, str) else value
    allowed = {name for own in types for name in own or ()}
    if "number" in allowed:
        allowed.add("integer")
    return value if "string" not in allowed or type_name(value) in allowed - {"string"} else text


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _force_parameter(argument: Argument, is_strict: bool, lark: Lark) -> str:
    opening = literal(f"<parameter={plain_name(argument.name)}>\n")
    closing = literal(f"\n{_END}\n")
    alternatives = branches(argument.schema, argument.schema)
    types = list(map(types_of, alternatives))
    if all(own is not None and "string" not in own for own in types):
        return f"{opening} {lark.json(argument.schema, is_strict)} {closing}"
    listed = list(map(listed_values, alternatives))
    if all(values or own == {"null"} for values, own in zip(listed, types, strict=True)):
        texts = [f"{_bare(value)}\n{_END}\n" for values in listed for value in values or [None]]
        return f"{opening} ({' | '.join(map(literal, texts))})"
    if _allows_any_text(argument.schema, alternatives):
        return f'{opening} {lark.text_until(_END)} "\\n"'
    raise Inexpressible


def _allows_any_text(schema: Json, alternatives: list[Json]) -> bool:
    """Whether the value is a string without conditions, or else null."""
    keywords = {*ANNOTATIONS, "type", "anyOf", "x-guidance"}
    return all(own.keys() <= keywords for own in (schema, *alternatives)) and all(
        (types_of(own) or {"any"}) <= {"string", "null"} for own in alternatives
    )
