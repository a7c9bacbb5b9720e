"""Parsing the command line's `dotted.key=value` arguments."""

import re
from typing import Any

from jaxinfer.config.paths import PATH_KEYS
from jaxinfer.utils.errors import brief
from jaxinfer.utils.yaml_text import parse_yaml, with_newlines

# These values are never YAML, so that output_dir=2025 is a folder's name.
_NAME_KEYS = ("output_dir", "engine.revision", "task.revision", "task.split", *PATH_KEYS)
# YAML would misread free text such as `###`, `Q:` or `{context}`. The value of each of these keys
# is therefore parsed only if it matches the key's pattern.
_QUOTED = r"""(?s)".*"|'.*'"""
_TEXT_KEYS = {
    "task.prompt_template": _QUOTED,
    "task.answer_prefix": _QUOTED,
    "task.system": _QUOTED,
    "task.few_shot.answer_template": _QUOTED,
    "task.few_shot.separator": _QUOTED,
    "sampling.stop": rf"{_QUOTED}|\[.*\]",
}


def parse_override(override: str) -> tuple[str, Any]:
    r"""Returns the dotted key and its value.

    The shell removes the double quotes in which YAML reads `\n` as a newline, so an override does
    not need them.
    """
    dotted, equals, text = override.partition("=")
    if not equals or not all(dotted.split(".")):
        raise ValueError(f"{brief(override)} is not key=value; write it like sampling.seed=1")
    if text == "null":
        return dotted, None
    if dotted.endswith("extract.regex"):  # It is taken as typed, and replaces a named extractor.
        return dotted.removesuffix(".regex"), {"regex": text}
    if dotted in _NAME_KEYS:
        return dotted, text
    if dotted in _TEXT_KEYS and not re.fullmatch(_TEXT_KEYS[dotted], text):
        return dotted, with_newlines(text)
    value = parse_yaml(text, dotted, unquoted_newlines=True)
    if value is None and text != "~":
        raise ValueError(f"{dotted}: {text!r} is not a value; write null to unset it")
    return dotted, value
