"""Values between tags, where a string has no quotes and only its schema tells it from a number."""

import json
from enum import Enum, auto
from typing import Any

from jaxinfer.text.tool_calls.schemas import (
    ANNOTATIONS,
    branches,
    listed_values,
    type_name,
    types_of,
)
from jaxinfer.text.tool_calls.syntax import Json
from jaxinfer.text.tool_calls.values import as_json, read_whole

# Any other keyword would put a condition on text without quotes, which `%json` cannot check.
_TEXT_KEYWORDS = {
    *ANNOTATIONS,
    *("type", "enum", "const", "anyOf", "$ref", "$defs", "definitions", "x-guidance"),
}


class Text(Enum):
    """Which strings a schema allows."""

    NONE = auto()
    ANY = auto()
    SOME = auto()  # Only a grammar for JSON could say which.


def text_allowed_by(schema: Json) -> Text | list[Any]:
    """Returns a list if the schema allows a string, and names every value that it allows."""
    alternatives = branches(schema, schema)
    if all("string" not in (types_of(branch) or {"string"}) for branch in alternatives):
        return Text.NONE
    if not all(part.keys() <= _TEXT_KEYWORDS for part in (schema, *alternatives)):
        return Text.SOME
    listed = [
        [None] if types_of(branch) == {"null"} else listed_values(branch) for branch in alternatives
    ]
    if all(listed):
        return [value for values in listed for value in values or ()]
    if all((types_of(branch) or {"any"}) <= {"string", "null"} for branch in alternatives):
        return Text.ANY
    return Text.SOME


def read_unquoted(text: str, name: str, root: Json) -> Any:
    """Returns the value of the argument `name`, given its tool's schema."""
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


def write_unquoted(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)
