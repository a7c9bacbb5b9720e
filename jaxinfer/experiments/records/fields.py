"""Field names, types and limits that the readers of all formats share."""

import ast
import functools
import io
import json
import re
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jaxinfer.utils.errors import brief

MAX_RECORD_CHARACTERS = 64 << 20

Records = Iterator[tuple[str, Any]]  # each with its file and line


@functools.lru_cache(maxsize=4096, typed=True)  # Every record has the same few keys.
def field_name(key: object) -> str:
    """Normalizes a key or a heading, so that "Ground Truth" is ground_truth."""
    return re.sub(r"[\s_-]+", "_", str(key).strip().lower())


def fields_of(where: str, record: dict[Any, Any]) -> dict[str, Any]:
    fields = {field_name(key): value for key, value in record.items()}
    if len(fields) < len(record):
        raise ValueError(f"{where}: two of the keys {brief(list(record))} are the same name")
    return fields


def is_conversation(value: Any) -> bool:
    def is_message(item: Any) -> bool:
        return isinstance(item, dict) and "role" in map(field_name, item)

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def unpacked(value: Any, any_list: bool = False) -> Any:
    """A table's cell holds a list of text or of messages as JSON, or as Python prints it.

    A cell like `[1, 2]` may be an interval, so it is a list only where one is needed.
    """
    opening = r"[\[{]" if any_list else r"""\[\s*["'{]"""
    if isinstance(value, str) and re.match(opening, value):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def _python_literal(text: str) -> Any:
    """NumPy prints `['a' 'b']` without commas, which Python would read as the one string "ab"."""
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    pieces = []
    follows_a_string = False
    try:
        for token in (token for token in tokens if token.string.strip()):
            is_string = token.type == tokenize.STRING
            pieces.append("," * (is_string and follows_a_string) + token.string)
            follows_a_string = is_string
    except tokenize.TokenError:
        raise ValueError from None
    return ast.literal_eval(" ".join(pieces))


class Columns(dict[str, Any]):
    """A record whose keys are found however they are spelled, as they are in a template."""

    def __missing__(self, key: str) -> Any:
        for name, value in self.items():
            if field_name(name) == field_name(key):
                return value
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return field_name(key) in map(field_name, self)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401
