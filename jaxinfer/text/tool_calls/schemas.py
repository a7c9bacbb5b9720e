"""Taking a tool's JSON schema apart, for formats that write each argument by itself."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxinfer.text.tool_calls.syntax import Inexpressible, Json, Tool
from jaxinfer.text.tool_calls.values import as_json

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_DEFINITIONS = ("$defs", "definitions")
_COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "x-guidance"}
# Each argument that has a reference gets a copy of all the definitions.
MAX_ARGUMENTS_WITH_REFERENCES = 16
MAX_BRANCHES = 256
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class Argument(NamedTuple):
    name: str
    schema: Json  # It stands alone, with the definitions that it refers to.
    is_required: bool


def arguments_schema(tool: Tool) -> Json:
    """Closes the schema's objects. Left open, they tempt a model to invent keys without end."""
    schema: Json = copy.deepcopy({"type": "object"} | (tool.parameters or {"properties": {}}))
    parts = list(_subschemas(schema))
    # Where several schemas describe one object, none of them lists all of its keys.
    if any("allOf" in part or _is_extended(part) for part in parts):
        parts = [schema]
    for part in parts:
        lists_keys = part.get("properties") or (part is schema and "properties" in part)
        if lists_keys and not _COMBINING_KEYWORDS & part.keys():
            part.setdefault("additionalProperties", False)
    return schema


def _is_extended(schema: Json) -> bool:
    return "properties" in schema and bool(_COMBINING_KEYWORDS & schema.keys())


def _subschemas(schema: Any) -> Iterator[Json]:
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in schema.items():
        if keyword in ("properties", *_DEFINITIONS) and isinstance(value, dict):
            value = list(value.values())
        elif keyword not in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf"):
            continue
        for part in value if isinstance(value, list) else [value]:
            yield from _subschemas(part)


def listed_arguments(tool: Tool) -> list[Argument]:
    """Raises Inexpressible if the schema says more than what each of its properties may be."""
    schema = arguments_schema(tool)
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not (
        schema.keys() <= {*_PLAIN_OBJECT, *ANNOTATIONS, *_DEFINITIONS}
        and schema.get("additionalProperties") is False
        and isinstance(properties, dict)
        and all(isinstance(part, dict) for part in properties.values())
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    ):
        raise Inexpressible
    texts = {name: as_json(part) for name, part in properties.items()}
    referring = {name for name, text in texts.items() if '"$ref"' in text}
    if len(referring) > MAX_ARGUMENTS_WITH_REFERENCES or _refers_to_its_root(schema):
        raise Inexpressible

    def shared(name: str) -> Json:
        keys = ("x-guidance", *(_DEFINITIONS if name in referring else ()))
        return {key: schema[key] for key in keys if key in schema}

    return [
        Argument(name, part | shared(name), name in required) for name, part in properties.items()
    ]


def branches(schema: Any, root: Json) -> list[Json]:
    """Follows references and unions, and returns the schemas at their ends.

    What it cannot follow comes back as the empty schema, which allows anything.
    """
    found: list[Json] = []
    unread = [schema]
    for _ in range(MAX_BRANCHES):
        if not unread:
            return found
        part = unread.pop()
        if not isinstance(part, dict):
            found.append({})
        elif isinstance(reference := part.get("$ref"), str):
            unread.append(_definition(reference, root))
        elif isinstance(union := part.get("anyOf", part.get("oneOf")), list):
            unread += union
        elif isinstance(parts := part.get("allOf"), list) and len(parts) == 1:
            unread += parts  # Older pydantic wraps a reference like this.
        else:
            found.append(part)
    return [{}]


def types_of(schema: Json) -> set[str] | None:
    """Returns the JSON types that a branch allows, or None if it allows any."""
    if (values := listed_values(schema)) is not None:
        return set(map(type_name, values))
    types = schema.get("type")
    if isinstance(types, list):
        return set(map(str, types))
    return {types} if isinstance(types, str) else None


def listed_values(schema: Json) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def type_name(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def _definition(reference: str, root: Json) -> Any:
    value: Any = root
    for key in reference.split("/")[1:]:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _refers_to_its_root(schema: Json) -> bool:
    """Only a reference to a definition still holds once an argument's schema stands alone."""
    text = as_json(schema)
    to_definitions = sum(text.count(f'"$ref": "#/{key}/') for key in _DEFINITIONS)
    return text.count('"$ref": ') > to_definitions
