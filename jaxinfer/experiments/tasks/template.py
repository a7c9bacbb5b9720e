"""Prompt templates: `{name}` is a field, and `{{` and `}}` are braces. Nothing is evaluated.

`{name[0]}` and `{name[key]}` reach into a field, and `{name:letters}` lays out a list.
"""

import functools
import re
import string
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jaxinfer.experiments.records.fields import field_name, unpacked
from jaxinfer.utils.errors import brief, suggest

_BRACES = "write {{ and }} for braces"


def lettered(items: list[Any]) -> str:
    if len(items) > len(string.ascii_uppercase):
        raise ValueError(f"there are not enough letters for {len(items)} choices")
    return "\n".join(map("{}. {}".format, string.ascii_uppercase, items))


LAYOUTS: dict[str, Callable[[list[Any]], str]] = {
    "letters": lettered,
    "lines": lambda items: "\n".join(map(str, items)),
}


class _Part(NamedTuple):
    text: str
    path: str | None  # the field that follows the text, like `choices[0]`
    layout: str


def template_fields(template: str) -> list[str]:
    return list(map(column_of, template_paths(template)))


def template_paths(template: str) -> list[str]:
    return [part.path for part in _parse(template) if part.path]


@functools.lru_cache
def column_of(path: str) -> str:
    return field_name(re.sub(r"(\[[^\]]+\])+$", "", path) or path)


def look_up(fields: Mapping[str, Any], path: str) -> Any:
    """Returns None if the record has no such value."""
    if field_name(path) in fields:  # A heading may have brackets, as in "Length [m]".
        return fields[field_name(path)]
    value = fields.get(column_of(path))
    for key in re.findall(r"\[([^\]]+)\]", path):
        value = unpacked(value, any_list=True)
        if isinstance(value, list) and re.fullmatch("-?[0-9]+", key):
            value = value[int(key)] if -len(value) <= int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def escape_hint(name: str) -> str:
    return "write {{" + name + "}} for the text {" + name + "}"


def require_fields(template: str, known: Collection[str], required: str) -> None:
    fields = template_fields(template)
    if unknown := [name for name in fields if name not in known]:
        hint = suggest(unknown[0], known)
        raise ValueError(f"prompt_template has the unknown field {{{unknown[0]}}}; {hint}")
    if fields.count(required) != 1:
        raise ValueError(f"prompt_template must have {{{required}}} once")


def fill(template: str, fields: Mapping[str, Any], key: str = "prompt_template") -> str:
    """Errors call the template by its `key`."""
    parts = _parse(template)
    values = [_text(part.path, part.layout, fields, key) if part.path else "" for part in parts]
    if not any(values) and (names := template_fields(template)):
        raise ValueError(f"no text for {key}'s {{{names[0]}}}")
    return "".join(part.text + value for part, value in zip(parts, values, strict=True))


def _text(path: str, layout: str, fields: Mapping[str, Any], key: str) -> str:
    value = look_up(fields, path)
    name = field_name(path)
    if layout and value is not None:
        items = unpacked(value, any_list=True)
        if not isinstance(items, list) or not all(map(_is_text, items)):
            raise ValueError(f"{key}'s {{{name}:{layout}}} needs a list, not {brief(value)}")
        return LAYOUTS[layout](items)
    if _is_text(value):
        return str(value)
    hint = ""
    if isinstance(value, list):
        hint = f"; it is a list, so write {{{name}[0]}}, {{{name}:letters}} or {{{name}:lines}}"
    elif column_of(path) not in fields:
        hint = f"; add that field, or {escape_hint(name)}"
    raise ValueError(f"no text for {key}'s {{{name}}}{hint}")


def _is_text(value: Any) -> bool:
    return isinstance(value, str | int | float)


@functools.lru_cache
def _parse(template: str) -> list[_Part]:
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"prompt_template: {error}; {_BRACES}") from None
    for _, path, layout, conversion in parts:
        if path == "" or conversion or (layout and layout not in LAYOUTS):
            raise ValueError(
                "prompt_template: a field is only a name, like {input}, {choices[0]} or "
                f"{{choices:letters}}; {_BRACES}"
            )
    return [_Part(text, path, layout or "") for text, path, layout, _ in parts]
