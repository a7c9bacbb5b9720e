"""A request's tools: which calls it allows or forces, and returning those that the model makes."""

import json
import uuid
from collections.abc import Callable
from typing import Any

from jaxinfer.config.structured_outputs import StructuredOutputsParams
from jaxinfer.engine.background_engine import BackgroundEngine
from jaxinfer.server.errors import ApiError
from jaxinfer.server.protocol import ChatRequest, Json, check_constraint_size
from jaxinfer.server.settings import MAX_DEPTH
from jaxinfer.server.strict_tools import compile_validators
from jaxinfer.text.tool_calls.forcing import ForcedCalls
from jaxinfer.text.tool_calls.reader import CallReader
from jaxinfer.text.tool_calls.syntax import Call, Tool
from jaxinfer.utils.errors import brief, is_deeper

_OTHERWISE = "Force a call with tool_choice, or start the server with"


class Tools:
    """The tools that a request lets the model call, given its `tool_choice`."""

    def __init__(self, request: ChatRequest, llm: BackgroundEngine) -> None:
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
        if choice.type == "none":
            functions = {}
        self._llm = llm
        self.by_name = {
            name: Tool(name, function.parameters or {}, function.strict)
            for name, function in functions.items()
        }
        self.are_forced = choice.type in ("required", "function")
        self._are_parallel = request.parallel_tool_calls and choice.type != "function"
        # A grammar already checks forced calls.
        strict = [] if self.are_forced else [tool for tool in functions.values() if tool.strict]
        self._validators: dict[str, Callable[[Any], bool]] = compile_validators(strict)

    def require_a_known_format(self) -> None:
        """Refuse to leave the choice to a model whose calls would come back as text."""
        support = self._llm.tokenizer.tool_support
        if not support.shows_tools:
            problem = "the chat template ignores them, so the model cannot choose one"
            raise ApiError(400, f"tools: {problem}. {_OTHERWISE} another --chat-template", "tools")
        if not support.own_formats:
            problem = "the chat template's format for calls is unknown, so they could not be read"
            raise ApiError(400, f"tools: {problem}. {_OTHERWISE} --tool-call-parser", "tools")

    def grammar(self, answer: StructuredOutputsParams | None, field: str) -> str:
        """Return the grammar of a call, or unless that is forced, of a call or the answer."""
        if answer and answer.json is None and not answer.json_object:
            raise ValueError(f"{field}: only a JSON form can stand beside tools")
        schema = None
        if answer and not self.are_forced:
            schema = {"type": "object"} if answer.json is None else answer.json
        tools = list(self.by_name.values())
        spacing = answer.whitespace_pattern if answer else None
        calls = ForcedCalls(tools, self._are_parallel, schema, spacing)
        tokenizer = self._llm.tokenizer
        try:
            check_constraint_size({"json": [schema, *(tool.parameters for tool in tools)]})
            return calls.grammar(tokenizer.tool_support.written_format, tokenizer.call_markers)
        except ValueError as error:
            raise ValueError(f"tools: {error}") from None

    def new_reader(self) -> CallReader:
        formats = self._llm.tokenizer.tool_support.read_formats
        return CallReader(
            formats, self.by_name, self._is_valid, self._llm.tokenizer.reasoning_format
        )

    def describe(self, calls: list[Call]) -> list[Json]:
        return [
            {
                # Mistral's template refuses a call whose id is not nine letters and digits.
                "id": uuid.uuid4().hex[:9],
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for name, arguments in (calls if self._are_parallel else calls[:1])
        ]

    def _is_valid(self, call: Call) -> bool:
        if is_deeper(call.arguments, MAX_DEPTH):  # It would be refused as history.
            return False
        return call.name not in self._validators or self._validators[call.name](call.arguments)
