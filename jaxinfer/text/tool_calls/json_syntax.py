"""Calls whose arguments are one JSON object."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxinfer.text.harmony.markup import CHANNEL, CONSTRAIN, MESSAGE
from jaxinfer.text.lark import Lark, literal
from jaxinfer.text.tool_calls.schemas import arguments_schema
from jaxinfer.text.tool_calls.syntax import NAME, Call, Json, Tool, expect, loosely, plain_name
from jaxinfer.text.tool_calls.values import as_json, read_bracketed, read_whole

_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


@dataclass(frozen=True)
class JsonObject:
    """`{"name": "add", "arguments": {"x": 1}}`"""

    key: str = "arguments"
    # With no marker before it, an object that has only a name may well be an answer.
    needs_arguments: bool = False

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[Call, int]:
        value, end = read_bracketed(text, start)
        if not (isinstance(value, dict) and value.keys() <= _CALL_KEYS):
            raise ValueError("not a call")
        default: Json | None = None if self.needs_arguments else {}
        arguments = value.get("arguments", value.get("parameters", default))
        if isinstance(arguments, str):
            arguments = read_whole(arguments.strip() or "{}")
        return _checked(value.get("name"), arguments), end

    def write(self, call: Call) -> str:
        return as_json({"name": call.name, self.key: call.arguments})

    def force(self, tool: Tool, lark: Lark) -> str:
        opening = f'{{"name": {as_json(tool.name)}, "{self.key}": '
        return f'{literal(opening)} {lark.json(arguments_schema(tool), tool.is_strict)} "}}"'


@dataclass(frozen=True)
class NameThenJson:
    """`add[ARGS]{"x": 1}`, where `between` is `[ARGS]`."""

    between: str
    id_marker: str = ""  # It and an id of nine characters may follow the name.

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[Call, int]:
        call_id = rf"(?:{re.escape(self.id_marker)}\w*)?" if self.id_marker else ""
        head = expect(rf"({NAME}){call_id}{loosely(self.between)}\s*", text, start)
        arguments, end = read_bracketed(text, head.end())
        return _checked(head[1], arguments), end

    def write(self, call: Call) -> str:
        return call.name + self.between + as_json(call.arguments)

    def force(self, tool: Tool, lark: Lark) -> str:
        call_id = f"({lark.markup(self.id_marker)} /[a-zA-Z0-9]{{9}}/)?" if self.id_marker else ""
        arguments = lark.json(arguments_schema(tool), tool.is_strict)
        return f"{literal(plain_name(tool.name))} {call_id} {lark.markup(self.between)} {arguments}"


class HarmonyCall(NameThenJson):
    """`add <|constrain|>json<|message|>{"x": 1}`. What is left of the header varies."""

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[Call, int]:
        header = rf"(?:[\w\s]|{re.escape(CHANNEL)}|{re.escape(CONSTRAIN)})*+{re.escape(MESSAGE)}"
        head = expect(rf"((?>{NAME})){header}\s*", text, start)
        arguments, end = read_bracketed(text, head.end())
        return _checked(head[1], arguments), end


def _checked(name: Any, arguments: Any) -> Call:
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return Call(name, arguments)
