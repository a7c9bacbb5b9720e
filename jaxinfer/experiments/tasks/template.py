"""Prompt templates: `{name}` is a field, and `{{` and `}}` are braces. Nothing is evaluated."""

import string
from collections.abc import Collection, Mapping

from jaxinfer.experiments.records.fields import field_name
from jaxinfer.utils.errors import suggest

_BRACES = "write {{ and }} for braces"


def template_fields(template: str) -> list[str]:
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"prompt_template: {error}; {_BRACES}") from None
    if any(name is not None and (not name or spec or form) for _, name, spec, form in parts):
        raise ValueError(f"prompt_template: a field is only a name, like {{input}}; {_BRACES}")
    return [field_name(name) for _, name, _, _ in parts if name]


def escape_hint(name: str) -> str:
    return "write {{" + name + "}} for the text {" + name + "}"


def require_fields(template: str, known: Collection[str], required: str) -> None:
    fields = template_fields(template)
    if unknown := [name for name in fields if name not in known]:
        hint = suggest(unknown[0], known)
        raise ValueError(f"prompt_template has the unknown field {{{unknown[0]}}}; {hint}")
    if fields.count(required) != 1:
        raise ValueError(f"prompt_template must have {{{required}}} once")


def fill(template: str, fields: Mapping[str, object]) -> str:
    return "".join(
        text + (str(fields[field_name(name)]) if name else "")
        for text, name, _, _ in string.Formatter().parse(template)
    )
