"""Gemma 4's calls, whose keys have no quotes and whose strings have a token for a quote."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxinfer.text.lark import Lark, literal
from jaxinfer.text.tool_calls.schemas import Argument, listed_arguments
from jaxinfer.text.tool_calls.syntax import NAME, Call, Inexpressible, Tool, expect, plain_name
from jaxinfer.text.tool_calls.unquoted import Text, text_allowed_by
from jaxinfer.text.tool_calls.values import as_json

QUOTE = '<|"|>'
_STRING = re.compile(rf"{re.escape(QUOTE)}(.*?){re.escape(QUOTE)}", re.DOTALL)
_BARE_KEY = re.compile(r'[^\s:,{}\[\]"<](?:[^:,{}\[\]"<]*[^\s:,{}\[\]"<])?')
_JSON = json.JSONDecoder(strict=False)


class GemmaCall:
    """`add{x:1,note:<|"|>hi<|"|>}`. A value may also be JSON, which is how some are forced."""

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[Call, int]:
        head = expect(rf"({NAME})\{{", text, start)
        pairs, end = _read_items(text, head.end(), _read_pair, "}")
        return Call(head[1], dict(pairs)), end

    def write(self, call: Call) -> str:
        return call.name + _written(call.arguments)

    def force(self, tool: Tool, lark: Lark) -> str:
        # The template sorts the keys, so that is the order which the model knows.
        arguments = sorted(listed_arguments(tool), key=lambda argument: argument.name.lower())
        forced = [
            (_force_argument(argument, tool.is_strict, lark), argument.is_required)
            for argument in arguments
        ]
        return f'{literal(plain_name(tool.name) + "{")} {lark.in_order(forced, ",")} "}}"'


def _read_value(text: str, start: int) -> tuple[Any, int]:
    if string := _STRING.match(text, start):
        return string[1], string.end()
    if text.startswith("{", start):
        pairs, end = _read_items(text, start + 1, _read_pair, "}")
        return dict(pairs), end
    if text.startswith("[", start):
        return _read_items(text, start + 1, _read_value, "]")
    if text.startswith("None", start):  # The template prints null as Python does.
        return None, start + len("None")
    return _JSON.raw_decode(text, start)


def _read_pair(text: str, start: int) -> tuple[tuple[str, Any], int]:
    bare = _BARE_KEY.match(text, start)
    key, end = (bare[0], bare.end()) if bare else _read_value(text, start)
    if not isinstance(key, str):
        raise ValueError("a key must be text")
    value, end = _read_value(text, expect(r"\s*:\s*", text, end).end())
    return (key, value), end


def _read_items(
    text: str, start: int, read_item: Callable[[str, int], tuple[Any, int]], closing: str
) -> tuple[list[Any], int]:
    items = []
    position = expect(r"\s*", text, start).end()
    while not text.startswith(closing, position):
        item, end = read_item(text, position)
        items.append(item)
        position = expect(rf"\s*(?:,\s*|(?={re.escape(closing)}))", text, end).end()
    return items, position + 1


def _written(value: Any) -> str:
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return as_json(value)


def _force_argument(argument: Argument, is_strict: bool, lark: Lark) -> str:
    """A plain string is forced between the model's own quotes, and any other value as JSON."""
    if not _BARE_KEY.fullmatch(argument.name):
        raise Inexpressible
    allowed = text_allowed_by(argument.schema)
    if allowed is Text.ANY:
        value = f"{lark.markup(QUOTE)} {lark.text_until(QUOTE)}"
    elif isinstance(allowed, list) and QUOTE not in "".join(map(str, allowed)):
        value = lark.rule(" | ".join(lark.markup(_written(choice)) for choice in allowed))
    else:
        value = lark.json(argument.schema, is_strict)
    return f"{literal(argument.name + ':')} {value}"
