"""Making a chat template take a given date for today."""

import datetime
import json
import re
from typing import Any

_CLOCK = "strftime_now"  # transformers gives every template this function.
_DIRECTIVE = re.compile(r"%-?[A-Za-z]")
# transformers passes only plain data to a template, so a macro has to replace the function.
_MACRO = """
{%- macro strftime_now(format) -%}
    {%- set date = namespace(text=format) -%}
    {%- for directive, value in FIELDS.items() -%}
        {%- set date.text = date.text.replace(directive, value) -%}
    {%- endfor -%}
    {{- date.text -}}
{%- endmacro -%}
{{- '' }}"""


def writes_date(template: Any) -> bool:
    return _CLOCK in str(template)


def on_date(template: Any, date: str | None) -> Any:
    """Takes Jinja text, or a tokenizer's mapping of several. The time of day is midnight."""
    if not (date and writes_date(template)):
        return template
    if isinstance(template, dict):
        return {name: on_date(jinja, date) for name, jinja in template.items()}
    day = datetime.date.fromisoformat(date)
    fields = {directive: day.strftime(directive) for directive in _DIRECTIVE.findall(template)}
    return _MACRO.replace("FIELDS", json.dumps(fields)) + template
