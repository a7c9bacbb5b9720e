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
from pydantic.json_schema import SkipJsonSchema

from jaxinfer.config import SamplingParams
from jaxinfer.config.base import Settings
from jaxinfer.config.sampling import TokenId, TopCount
from jaxinfer.config.steering import SteeringVector
from jaxinfer.config.structured_outputs import StructuredOutputsParams
from jaxinfer.server import settings as limits
from jaxinfer.server.json_size import measure
from jaxinfer.utils.errors import brief, closest, is_deeper

Json = dict[str, Any]
Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
# Clients send these to ask for nothing, so they count as absent.
_NO_OP_VALUES: Json = {
    "detokenize": True,
    "function_call": "none",
    "functions": [],
    "logits_processors": [],
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "stop": "",
    "suffix": "",
}
# The server never runs code or reads a file that a request names.
_REFUSED_FIELDS = {
    "logits_processors": "the server takes no code; use logit_bias, allowed_token_ids or bad_words",
    "detokenize": "a response holds text, so it cannot be turned off",
    **dict.fromkeys(
        ("lora_request", "lora_path", "lora_name", "lora_local_path"),
        "the server takes no adapter from a request; put a name from --lora-modules in `model`",
    ),
}
# This is a hint for other providers' caches, and clients put it on any object.
_CACHE_HINT = "cache_control"
_TOKEN_LIST_LIMIT = Field(max_length=limits.MAX_LISTED_TOKENS, fail_fast=True)


def _without_nulls_and_hints(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None and key != _CACHE_HINT}


def _as_batch(prompt: Any) -> list[Any]:
    def is_single_prompt(value: Any) -> bool:
        is_ids = isinstance(value, list) and set(map(type, value)) <= {int}
        return is_ids or isinstance(value, str)

    if is_single_prompt(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_single_prompt, prompt)):
        return prompt
    raise ValueError(f"should be text, token ids, or a list of either, not {brief(prompt)}")


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it has {count} {what}, and the limit is {limit}")


def _max_keys(limit: int) -> BeforeValidator:
    """Limit a mapping's size up front. pydantic would first build an error for each bad entry."""

    def check(value: Any) -> Any:
        if isinstance(value, dict):
            _check_count(len(value), limit, "keys")
        return value

    return BeforeValidator(check)


def check_constraint_size(values: Any) -> Any:
    """Limit the size of `structured_outputs`, before a schema in a string is parsed."""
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


def _parse_call_arguments(messages: list["Message"]) -> list["Message"]:
    """Parse each call's arguments, since templates print them as JSON. Other text stays text."""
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


class _StrictModel(BaseModel):
    """A nested object that refuses unknown keys, and drops those that are null."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        _check_count(len(values), limits.MAX_KEYS, "keys")
        return _without_nulls_and_hints(values)


class _TemplateModel(_StrictModel):
    """A nested object whose unknown keys go to the chat template."""

    model_config = ConfigDict(extra="allow")


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class CalledFunction(_TemplateModel):
    name: str
    arguments: Any = None


class ToolCall(_TemplateModel):
    function: CalledFunction


class Message(_TemplateModel):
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
    AfterValidator(_parse_call_arguments),
]


class Function(_StrictModel):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class Tool(_StrictModel):
    type: Literal["function"]
    function: Function


class FunctionName(_StrictModel):
    name: str


class ToolChoice(_StrictModel):
    type: Literal["none", "auto", "required", "function"]
    function: FunctionName | None = None


class NamedSchema(_StrictModel):
    name: str = ""
    description: str = ""
    schema_: Json = Field(alias="schema")
    strict: bool = True  # it is always enforced


class ResponseFormat(_StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type 'json_schema' and the field json_schema need each other")
        return self


class StreamOptions(_StrictModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class RequestedSteering(SteeringVector):
    """Validation stops at the first bad number, and builds no error for each of the others."""

    vector: tuple[float, ...] = Field(min_length=1, repr=False, fail_fast=True)


class RequestBody(Settings):
    """The base of every request body. An unknown field is refused by name."""

    model: str | None = None

    def __init__(self, /, **values: Any) -> None:
        values = {
            key: value
            for key, value in _without_nulls_and_hints(values).items()
            if _NO_OP_VALUES.get(key) != value
        }
        known = type(self).model_fields
        for key in values:
            if key in _REFUSED_FIELDS:
                raise ValueError(f"{key}: {_REFUSED_FIELDS[key]}")
            if key not in known:
                match = closest(key, known, 0.85)
                hint = f"; did you mean {match!r}?" if match else ""
                raise ValueError(f"{brief(key)[1:-1]}: this field is not supported{hint}")
        super().__init__(**values)


class ConversationRequest(RequestBody):
    """The fields that go to the chat template."""

    messages: Messages = Field(min_length=1)
    tools: Annotated[
        list[Tool],
        Field(max_length=limits.MAX_TOOLS, fail_fast=True),
        BeforeValidator(_check_tools_size),
    ] = Field([])
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Annotated[Json, _max_keys(limits.MAX_KEYS)] = Field({})
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )

    @model_validator(mode="after")
    def _check_final_message(self) -> Self:
        is_asked = "add_generation_prompt" in self.model_fields_set and self.add_generation_prompt
        if is_asked and self.continue_final_message:
            raise ValueError("add_generation_prompt: it contradicts continue_final_message")
        return self


class GenerationRequest(RequestBody, SamplingParams):
    """The fields that the chat and completions routes share."""

    n: int = Field(1, ge=1, le=limits.MAX_N)
    best_of: int | None = Field(None, ge=1, le=limits.MAX_N)
    stop: Annotated[list[Stop], Field(max_length=limits.MAX_STOPS, fail_fast=True)] = Field(
        [], description="A list, or one string."
    )
    stop_token_ids: Annotated[list[TokenId], _TOKEN_LIST_LIMIT] = Field([])
    logit_bias: Annotated[dict[TokenId, float] | None, _max_keys(limits.MAX_LISTED_TOKENS)] = None
    allowed_token_ids: (
        Annotated[
            list[TokenId], Field(min_length=1, max_length=limits.MAX_ALLOWED_TOKENS, fail_fast=True)
        ]
        | None
    ) = None
    bad_words: list[Stop] = Field([], max_length=limits.MAX_BAD_WORDS, fail_fast=True)
    steering: list[RequestedSteering] = Field(  # type: ignore[assignment]
        [], max_length=limits.MAX_STEERING_VECTORS, fail_fast=True
    )
    hidden_states: list[int] = Field([], max_length=limits.MAX_HIDDEN_LAYERS, fail_fast=True)
    logits_processors: SkipJsonSchema[list[Any]] = Field([])
    detokenize: SkipJsonSchema[bool] = True
    structured_outputs: Annotated[
        StructuredOutputsParams | None, BeforeValidator(check_constraint_size)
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
    request_id: str | None = Field(
        None, pattern=r"^[ -~]{1,256}$", description="It becomes the end of the response's id."
    )
    # These change no answer.
    store: bool = False
    prompt_cache_retention: str = ""
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: Json = Field({})

    @property
    def samples(self) -> int:
        """The sequences that the engine runs for each prompt."""
        return self.best_of or self.n

    @property
    def may_compile_schema(self) -> bool:
        """Whether preparing the request may compile a grammar, which can take seconds."""
        fields = ("guided_", "structured_outputs", "response_format", "tool_choice")
        return any(field.startswith(fields) for field in self.model_fields_set)


class CompletionRequest(GenerationRequest):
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


class ChatRequest(ConversationRequest, GenerationRequest):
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
    include_reasoning: bool = True
    stop_in_reasoning: bool = False  # A client's stops are meant for `content`.
    service_tier: Literal["auto", "default", "flex", "scale", "priority"] = "auto"
    verbosity: Literal["low", "medium", "high"] = "medium"

    @property
    def may_compile_schema(self) -> bool:
        return super().may_compile_schema or any(tool.function.strict for tool in self.tools)


class TokenizeRequest(ConversationRequest):
    """Text in `prompt`, or `messages`."""

    messages: Messages = Field([])
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(RequestBody):
    tokens: list[StrictInt] = Field(fail_fast=True)
