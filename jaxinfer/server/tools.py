"""Tool calls: the schema that forces one, and parsing them from a model's text."""

import json
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from jaxinfer.server.protocol import ChatRequest, Function, Json
from jaxinfer.server.strict_tools import compile_validators
from jaxinfer.utils.errors import brief

# Hermes and Qwen wrap each call in these.
OPEN_TAG = "<tool_call>"
CLOSE_TAG = "</tool_call>"
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put this before its bare JSON
_BARE_START = re.compile(rf"\s*({re.escape(PYTHON_TAG)}|[\[{{])")
# A list is read call by call, so that one that is cut short keeps its whole calls.
_BEFORE_CALL = re.compile(rf"\s*({OPEN_TAG}|{re.escape(PYTHON_TAG)})?\s*\[?\s*")
_AFTER_CALL = re.compile(rf"(\s*({CLOSE_TAG}|[;,\]]))?(\s*$)?")
_COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}


class Tools:
    """The tools that a request lets the model call, given its `tool_choice`."""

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

    def schema(self, answer_schema: Json | None = None) -> Json:
        """Return the JSON schema of a call or a list of calls, or else of `answer_schema`.

        A call has the form that Llama 3 writes bare, and that Hermes wraps in tags.
        """
        calls = [_call_schema(function, i) for i, function in enumerate(self.functions.values())]
        call = {"$ref": "#/$defs/call"}
        alternatives: list[Json] = [call]
        if self.are_parallel:
            alternatives.append({"type": "array", "items": call, "minItems": 1})
        if answer_schema is not None:
            alternatives.append(_with_own_id(answer_schema, "answer"))
        schema: Json = {"anyOf": alternatives, "$defs": {"call": {"anyOf": calls}}}
        for part in (answer_schema, *(function.parameters for function in self.functions.values())):
            if part and "x-guidance" in part:  # llguidance reads its options at the root alone
                schema["x-guidance"] = part["x-guidance"]
        return schema

    def validators(self) -> dict[str, Callable[[Any], bool]]:
        """Return a test of the arguments for each tool. A grammar already checks forced calls."""
        strict = [
            function
            for function in self.functions.values()
            if function.strict and not self.are_forced
        ]
        return dict.fromkeys(self.functions, lambda _: True) | compile_validators(strict)


class ToolCallParser:
    """Passes text on until a tool call may have begun, and buffers the rest until the end."""

    def __init__(self, validators: Mapping[str, Callable[[Any], bool]], parallel: bool) -> None:
        self._validators = validators
        self._parallel = parallel
        self._buffer = ""
        self._at_start = True
        self._in_call = False

    def add(self, text: str) -> str:
        """Take a delta, and return the text that can now be sent as content."""
        self._buffer += text
        buffer = self._buffer
        if self._in_call or (self._at_start and PYTHON_TAG.startswith(buffer.lstrip())):
            return ""
        if self._at_start and _BARE_START.match(buffer):
            self._in_call = True
            return ""
        start = buffer.find(OPEN_TAG)
        self._in_call = start >= 0
        if not self._in_call:
            start = buffer.rfind("<")
            start = start if start >= 0 and OPEN_TAG.startswith(buffer[start:]) else len(buffer)
        content = buffer[:start].rstrip()  # White space before a call is not content.
        self._buffer = buffer[len(content) :]
        self._at_start = self._at_start and not content
        return content

    def finish(self) -> tuple[str, list[Json]]:
        """Return the remaining text and the calls. Only a whole call of a known tool counts."""
        buffer = self._buffer
        text = ""
        position = 0
        calls: list[Json] = []
        expects_json = self._at_start and bool(_BARE_START.match(buffer))
        while position < len(buffer):
            tag = position if expects_json else buffer.find(OPEN_TAG, position)
            if tag < 0:
                break
            start = _end_of(_BEFORE_CALL, buffer, tag)
            call, end = self._try_parse_call(buffer, start, is_bare=expects_json)
            if call:
                text += buffer[position:tag].rstrip()
                calls.append(call)
                position = end
            elif expects_json:
                expects_json = False
            else:
                text += buffer[position:start]
                position = start
        return text + buffer[position:], calls if self._parallel else calls[:1]

    def _try_parse_call(self, text: str, start: int, is_bare: bool) -> tuple[Json | None, int]:
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
            return self._validate_call(value, is_bare), _end_of(_AFTER_CALL, text, end)
        except (ValueError, TypeError, KeyError, RecursionError):
            return None, start

    def _validate_call(self, value: Any, is_bare: bool) -> Json:
        # Bare JSON with only a name may well be an answer, so it needs arguments to be a call.
        default_arguments: Json | None = None if is_bare else {}
        name = value["name"]
        arguments = value.get("arguments", value.get("parameters", default_arguments))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        is_call = value.keys() <= {"name", "arguments", "parameters", "type"}
        if not (is_call and isinstance(arguments, dict) and self._validators[name](arguments)):
            raise ValueError
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        function = {"name": name, "arguments": text}
        # Mistral's template refuses a call whose id is not nine letters and digits.
        return {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _call_schema(function: Function, number: int) -> Json:
    arguments: Json = {"type": "object"} | (function.parameters or {"properties": {}})
    if "properties" in arguments and not _COMBINING_KEYWORDS & arguments.keys():
        arguments.setdefault("additionalProperties", False)  # a function takes no others
    return {
        "type": "object",
        "properties": {
            "name": {"const": function.name},
            "arguments": _with_own_id(arguments, number),
        },
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _with_own_id(schema: Json, name: int | str) -> Json:
    """Give a nested schema an `$id`, so that its references still start from its own root."""
    return {"$id": f"urn:jaxinfer:{name}"} | schema
