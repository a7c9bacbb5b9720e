"""The bodies of requests. A field that is not here is refused, and null is the same as absent."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictInt,
    model_validator,
)

from jaxinfer.config import SamplingParams
from jaxinfer.config.base import Settings
from jaxinfer.config.sampling import TokenId, TopCount
from jaxinfer.config.structured_outputs import StructuredOutputsParams
from jaxinfer.server import settings as limits
from jaxinfer.server.json_size import measure
from jaxinfer.utils.errors import brief, closest, is_deeper

Json = dict[str, Any]
Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
# Clients send these to ask for nothing, so they count as absent.
_SWITCHED_OFF: Json = {
    "bad_words": [],
    "functions": [],
    "return_token_ids": False,
    "stop": "",
    "store": False,
    "suffix": "",
}
_LISTED = Field(max_length=limits.MAX_LISTED_TOKENS, fail_fast=True)


def _without_nulls(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None}


def _as_batch(prompt: Any) -> list[Any]:
    def is_one(value: Any) -> bool:
        is_ids = isinstance(value, list) and set(map(type, value)) <= {int}
        return is_ids or isinstance(value, str)

    if is_one(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_one, prompt)):
        return prompt
    raise ValueError(f"should be text, token ids, or a list of either, not {brief(prompt)}")


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it has {count} {what}, and the limit is {limit}")


def _few_keys(limit: int) -> BeforeValidator:
    """pydantic measures a mapping last, after it has built an error for each wrong entry."""

    def check(value: Any) -> Any:
        if isinstance(value, dict):
            _check_count(len(value), limit, "keys")
        return value

    return BeforeValidator(check)


def check_form_size(values: Any) -> Any:
    """Takes the fields of `structured_outputs`, before a schema in a string is parsed."""
    if isinstance(values, dict):
        size = sum(len(json.dumps(value, ensure_ascii=False)) for value in values.values() if value)
        _check_count(size, limits.MAX_SCHEMA_CHARACTERS, "characters")
    return values


def _check_tools_size(tools: Any) -> Any:
    _check_count(measure(json.dumps(tools).encode()).values, limits.MAX_TOOL_VALUES, "JSON values")
    return tools


def _check_call_count(messages: Any) -> Any:
    count = 0
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and isinstance(calls := message.get("tool_calls"), list):
            count += len(calls)
    _check_count(count, limits.MAX_TOOL_CALLS, "tool calls")
    return messages


def _read_arguments(messages: list["Message"]) -> list["Message"]:
    """Templates print a call's arguments as JSON themselves. What is not JSON stays text."""
    values = 0
    for function in (call.function for message in messages for call in message.tool_calls):
        if not isinstance(function.arguments, str):
            continue
        values += measure(function.arguments.encode()).values
        _check_count(values, limits.MAX_VALUES, "JSON values or more in its calls' arguments")
        with suppress(ValueError, RecursionError):
            function.arguments = json.loads(function.arguments)
        if is_deeper(function.arguments, limits.MAX_DEPTH):
            raise ValueError(f"a call's arguments are nested deeper than {limits.MAX_DEPTH} levels")
    return messages


def _only_text(content: Any) -> Any:
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type", "text") != "text":
            raise ValueError(f"only text parts are supported, not {brief(part['type'])}")
    return content


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        _check_count(len(values), limits.MAX_KEYS, "keys")
        return _without_nulls(values)


class _ForTemplate(_Part):
    """Its other keys go to the chat template."""

    model_config = ConfigDict(extra="allow")


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class CalledFunction(_ForTemplate):
    name: str
    arguments: Any = None


class ToolCall(_ForTemplate):
    function: CalledFunction


class Message(_ForTemplate):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool", "function", "ipython"],
        AfterValidator(lambda role: "system" if role == "developer" else role),
    ]
    content: Annotated[
        Any, BeforeValidator(_only_text, json_schema_input_type=str | list[TextPart])
    ] = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)


Messages = Annotated[
    list[Message],
    Field(max_length=limits.MAX_MESSAGES, fail_fast=True),
    BeforeValidator(_check_call_count),
    AfterValidator(_read_arguments),
]


class Function(_Part):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class Tool(_Part):
    type: Literal["function"]
    function: Function


class FunctionName(_Part):
    name: str


class ToolChoice(_Part):
    type: Literal["none", "auto", "required", "function"]
    function: FunctionName | None = None


class NamedSchema(_Part):
    name: str = ""
    description: str = ""
    schema_: Json = Field(alias="schema")
    strict: bool = True  # it is always enforced


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type 'json_schema' and the field json_schema need each other")
        return self


class StreamOptions(_Part):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class Body(Settings):
    model: str | None = None

    def __init__(self, /, **values: Any) -> None:
        values = {k: v for k, v in _without_nulls(values).items() if _SWITCHED_OFF.get(k) != v}
        known = type(self).model_fields
        for key in (key for key in values if key not in known):
            hint = f"; did you mean {match!r}?" if (match := closest(key, known, 0.85)) else ""
            raise ValueError(f"{brief(key)[1:-1]}: this field is not supported{hint}")
        super().__init__(**values)


class Conversation(Body):
    messages: Messages = Field(min_length=1)
    tools: Annotated[
        list[Tool],
        Field(max_length=limits.MAX_TOOLS, fail_fast=True),
        BeforeValidator(_check_tools_size),
    ] = Field([])
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Annotated[Json, _few_keys(limits.MAX_KEYS)] = Field({})

    @model_validator(mode="after")
    def _check_the_ending(self) -> Self:
        is_asked = "add_generation_prompt" in self.model_fields_set and self.add_generation_prompt
        if is_asked and self.continue_final_message:
            raise ValueError("add_generation_prompt: it contradicts continue_final_message")
        return self


class Generation(Body, SamplingParams):
    n: int = Field(1, ge=1, le=limits.MAX_N)
    best_of: int | None = Field(None, ge=1, le=limits.MAX_N)
    stop: Annotated[list[Stop], Field(max_length=limits.MAX_STOPS, fail_fast=True)] = Field(
        [], description="A list, or one string."
    )
    stop_token_ids: Annotated[list[TokenId], _LISTED] = Field([])
    logit_bias: Annotated[dict[TokenId, float] | None, _few_keys(limits.MAX_LISTED_TOKENS)] = None
    structured_outputs: Annotated[
        StructuredOutputsParams | None, BeforeValidator(check_form_size)
    ] = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, fail_fast=True)
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    priority: int = Field(
        0,
        ge=-(2**63),
        lt=2**63,
        description="Among the requests of one API key, the lowest goes first.",
    )
    cache_salt: str | None = Field(
        None,
        min_length=1,
        max_length=limits.MAX_SALT_CHARACTERS,
        description="Only requests with the same API key and salt share the prefix cache.",
    )
    # These say who is asking, and change no answer.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: Json = Field({})

    @property
    def samples(self) -> int:
        return self.best_of or self.n

    @property
    def may_compile_schema(self) -> bool:
        fields = ("guided_", "structured_outputs", "response_format", "tool_choice")
        return any(field.startswith(fields) for field in self.model_fields_set)


class CompletionRequest(Generation):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once", "max_tokens": 9}]})

    prompt: Annotated[
        list[Any],
        PlainValidator(
            _as_batch, json_schema_input_type=str | list[str] | list[int] | list[list[int]]
        ),
    ]
    max_tokens: int | None = Field(None, ge=0)
    add_special_tokens: bool = True
    logprobs: Annotated[TopCount | None, BeforeValidator(lambda x: None if x is False else x)] = (
        None
    )


class ChatRequest(Conversation, Generation):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}]
        }
    )

    logprobs: bool = False
    top_logprobs: TopCount = 0
    max_completion_tokens: int | None = Field(None, ge=1)
    tool_choice: Annotated[
        ToolChoice,
        BeforeValidator(
            lambda value: {"type": value} if isinstance(value, str) else value,
            json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice,
        ),
    ] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    add_special_tokens: Literal[False] = False  # the template writes them
    modalities: list[Literal["text"]] = Field(["text"], fail_fast=True)
    service_tier: Literal["auto", "default"] = "auto"

    @property
    def may_compile_schema(self) -> bool:
        return super().may_compile_schema or any(tool.function.strict for tool in self.tools)


class TokenizeRequest(Conversation):
    """Text in `prompt`, or `messages`."""

    messages: Messages = Field([])
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    tokens: list[StrictInt] = Field(fail_fast=True)
