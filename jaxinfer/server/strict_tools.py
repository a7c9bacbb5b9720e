"""Checks of a call's arguments against the schema of a `strict` tool."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jsonschema_rs

from jaxinfer.server.protocol import Function
from jaxinfer.server.settings import MAX_STRICT_REFERENCES, MAX_STRICT_SECONDS
from jaxinfer.utils.errors import brief, first_line

_REFERENCE = re.compile(r'"\$\w*[rR]ef":')
# Shorter schemas without a pattern compile in milliseconds, so they need no subprocess.
_SAFE_CHARACTERS = 32 << 10
_PRECHECK_SCRIPT = f"""
import json, signal, sys
import jsonschema_rs
schemas = json.load(sys.stdin)
options = dict(retriever=dict().__getitem__, pattern_options=jsonschema_rs.RegexOptions())
jsonschema_rs.validator_for(dict(), **options)
signal.setitimer(signal.ITIMER_PROF, {MAX_STRICT_SECONDS})
for schema in schemas:
    jsonschema_rs.validator_for(schema, **options)
"""


def compile_validators(functions: list[Function]) -> dict[str, Callable[[Any], bool]]:
    """Return, for each function's name, a test of whether arguments fit its schema."""
    _require_tractable(functions)
    return {function.name: _validator(function) for function in functions}


def _require_tractable(functions: list[Function]) -> None:
    """Refuse schemas that are slow to compile, by trying them in a subprocess with a timer.

    jsonschema-rs holds the GIL as it compiles, and one pattern can take it a minute. The subprocess
    stops at the first invalid schema, as `compile_validators` then does.
    """
    text = json.dumps([function.parameters or {} for function in functions])
    if len(text) <= _SAFE_CHARACTERS and '"pattern' not in text:
        return
    command = [sys.executable, "-P", "-c", _PRECHECK_SCRIPT]
    if subprocess.run(command, input=text.encode(), capture_output=True).returncode < 0:
        raise ValueError(
            f"tools: the strict ones take over {MAX_STRICT_SECONDS} s to compile; simplify their "
            "patterns"
        )


def _validator(function: Function) -> Callable[[Any], bool]:
    def refuse(uri: str) -> Any:
        raise ValueError("a schema cannot refer to another document")

    count = len(_REFERENCE.findall(json.dumps(function.parameters)))
    try:
        if count > MAX_STRICT_REFERENCES:
            raise ValueError(f"{count} references exceed the limit of {MAX_STRICT_REFERENCES}")
        return jsonschema_rs.validator_for(
            function.parameters or {},
            retriever=refuse,
            pattern_options=jsonschema_rs.RegexOptions(),  # in linear time
        ).is_valid
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(f"tools: {brief(function.name)}: {first_line(error)[:300]}") from None
