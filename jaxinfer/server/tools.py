"""Tool calls: the schema that forces one, and reading them out of a model's text."""

import json
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from jaxinfer.server.protocol import ChatRequest, Function, Json
from jaxinfer.server.strict_tools import compile_checks
from jaxinfer.utils.errors import brief

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"  # Hermes and Qwen
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put this before its bare JSON
_BARE_START = re.compile(rf"\s*({re.escape(PYTHON_TAG)}|[\[{{])")
# A list is read call by call, so that one that is cut short keeps its whole calls.
_BEFORE_CALL = re.compile(rf"\s*({OPEN_TAG}|{re.escape(PYTHON_TAG)})?\s*\[?\s*")
_AFTER_CALL = re.compile(rf"(\s*({CLOSE_TAG}|[;,\]]))?(\s*$)?")
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}


class Tools:
    """Those that a request lets the model call."""

    def __init__(self, request: ChatRequest) -> None:
        choice = request.tool_choice
        functions = {tool.function.name: tool.function for tool in request.tools}
        if len(functions) < len(request.tools):
            raise ValueError("tools: two of them have the same name")
        if choice.type == "function":
            name = choice.function.name if choice.function else ""
            if name not in functions:
                raise ValueError(f"tool_choice: there is no tool named {brief(name)} in tools")
            functions = {name: functions[name]}
        if choice.type == "required" and not functions:
            raise ValueError("tool_choice: 'required' needs tools")
        self.functions = {} if choice.type == "none" else functions
        self.are_forced = choice.type in ("required", "function")
        self.are_parallel = request.parallel_tool_calls and choice.type != "function"

    def schema(self, or_else: Json | None = None) -> Json:
        """For a call, or a list of them, in the form that Llama 3 writes and Hermes wraps."""
        calls = [_call_schema(own, n) for n, own in enumerate(self.functions.values())]
        call = {"$ref": "#/$defs/call"}
        forms: list[Json] = [call]
        if self.are_parallel:
            forms.append({"type": "array", "items": call, "minItems": 1})
        if or_else is not None:
            forms.append(_embedded(or_else, "answer"))
        schema: Json = {"anyOf": forms, "$defs": {"call": {"anyOf": calls}}}
        for own in (or_else, *(function.parameters for function in self.functions.values())):
            if own and "x-guidance" in own:  # llguidance reads its options at the root alone
                schema["x-guidance"] = own["x-guidance"]
        return schema

    def checks(self) -> dict[str, Callable[[Any], bool]]:
        """By name, whether arguments will do. A grammar has already seen to a forced call's."""
        strict = [own for own in self.functions.values() if own.strict and not self.are_forced]
        return dict.fromkeys(self.functions, lambda _: True) | compile_checks(strict)


class CallReader:
    """Passes text on until a call may have begun, and keeps the rest until the output ends."""

    def __init__(self, checks: Mapping[str, Callable[[Any], bool]], parallel: bool) -> None:
        self._checks, self._parallel = checks, parallel
        self._held = ""
        self._at_start, self._in_call = True, False

    def add(self, text: str) -> str:
        held = self._held = self._held + text
        if self._in_call or (self._at_start and PYTHON_TAG.startswith(held.lstrip())):
            return ""
        if self._at_start and _BARE_START.match(held):
            self._in_call = True
            return ""
        start = held.find(OPEN_TAG)
        self._in_call = start >= 0
        if not self._in_call:
            start = held.rfind("<")
            start = start if start >= 0 and OPEN_TAG.startswith(held[start:]) else len(held)
        passed = held[:start].rstrip()  # space before a call is no content
        self._held, self._at_start = held[len(passed) :], self._at_start and not passed
        return passed

    def finish(self) -> tuple[str, list[Json]]:
        """What is not a whole call of a known tool stays text."""
        held, text, at = self._held, "", 0
        calls: list[Json] = []
        expects_json = self._at_start and bool(_BARE_START.match(held))
        while at < len(held):
            tag = at if expects_json else held.find(OPEN_TAG, at)
            if tag < 0:
                break
            start = _end_of(_BEFORE_CALL, held, tag)
            found, end = self._read(held, start, is_bare=expects_json)
            if found:
                text, calls, at = text + held[at:tag].rstrip(), [*calls, found], end
            elif expects_json:
                expects_json = False
            else:
                text, at = text + held[at:start], start
        return text + held[at:], calls if self._parallel else calls[:1]

    def _read(self, text: str, start: int, is_bare: bool) -> tuple[Json | None, int]:
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
            return self._call(value, is_bare), _end_of(_AFTER_CALL, text, end)
        except (ValueError, TypeError, KeyError, RecursionError):
            return None, start

    def _call(self, value: Any, is_bare: bool) -> Json:
        absent: Json | None = None if is_bare else {}  # a name alone may well be an answer
        name, arguments = value["name"], value.get("arguments", value.get("parameters", absent))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        is_call = value.keys() <= {"name", "arguments", "parameters", "type"}
        if not (is_call and isinstance(arguments, dict) and self._checks[name](arguments)):
            raise ValueError
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        function = {"name": name, "arguments": text}
        # Mistral's template refuses a call whose id is not nine letters and digits.
        return {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    return found.end() if (found := pattern.match(text, start)) else start


def _call_schema(function: Function, number: int) -> Json:
    arguments: Json = {"type": "object"} | (function.parameters or {"properties": {}})
    if "properties" in arguments and not _COMBINING & arguments.keys():
        arguments.setdefault("additionalProperties", False)  # a function takes no others
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": _embedded(arguments, number)},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _embedded(schema: Json, name: int | str) -> Json:
    """With an id of its own, its references still start from its own root."""
    return {"$id": f"urn:jaxinfer:{name}"} | schema
