"""Bodies that fit in 8 MiB and that the server must refuse, for a benchmark and a test.

Where a limit is applied before parsing, a second body stays under it to reach the next one.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]
HI = {"role": "user", "content": "Hi"}
VALUES = "JSON values"
CONTEXT = "max_model_len"


class LargeBody(NamedTuple):
    """A request that the server must refuse. Its body is large, so it is made on demand."""

    route: str
    make: Callable[[], Json | str]
    cause: str  # The error's message must contain this.


def as_json(body: Json | str) -> bytes:
    return (body if isinstance(body, str) else json.dumps(body, separators=(",", ":"))).encode()


def completion(cause: str, make: Callable[[], Json]) -> LargeBody:
    return LargeBody("/v1/completions", lambda: {"prompt": "a"} | make(), cause)


def chat(cause: str, make: Callable[[], Json]) -> LargeBody:
    return LargeBody("/v1/chat/completions", lambda: {"messages": [HI]} | make(), cause)


def numbered_keys(count: int, value: Any = 0) -> Json:
    return dict.fromkeys(map(str, range(count)), value)


def tool_calls(count: int, **fields: Any) -> Json:
    call = {"function": {"name": "", **fields}}
    return {"messages": [{"role": "assistant", "tool_calls": [call] * count}]}


def tools(count: int, **fields: Any) -> Json:
    return {"tools": [{"type": "function", "function": {"name": "f", **fields}}] * count}


def user_message(content: Any) -> Json:
    return {"messages": [{"role": "user", "content": content}]}


def empty_lists(count: int) -> str:
    return "[" + "[]," * count + "[]]"


LARGE_BODIES = {
    "digits, 8M": completion(CONTEXT, lambda: {"prompt": "1" * 8_000_000}),
    "digits in a message, 8M": chat(CONTEXT, lambda: user_message("1" * 8_000_000)),
    "digits in 56 prompts": completion(CONTEXT, lambda: {"prompt": ["1" * 140_000] * 56}),
    "digits in 60 prompts that fit": completion(
        "together", lambda: {"prompt": ["1" * 130_000] * 60}
    ),
    "digits to /tokenize, 8M": LargeBody("/tokenize", lambda: {"prompt": "1" * 8_000_000}, CONTEXT),
    "special tokens, 800k": chat(CONTEXT, lambda: user_message("<|im_end|>" * 800_000)),
    "tool calls, 320k": chat(VALUES, lambda: tool_calls(320_000)),
    "tool calls, 80k": chat("80000 tool calls", lambda: tool_calls(80_000)),
    "lists, 2.7M": completion(VALUES, lambda: {"metadata": {"a": [[]] * 2_700_000}}),
    "lists in arguments, 2.7M": chat(
        VALUES, lambda: tool_calls(1, arguments=empty_lists(2_700_000))
    ),
    "ids, 4M": completion(VALUES, lambda: {"prompt": [1] * 4_000_000}),
    "ids, 2M": completion(CONTEXT, lambda: {"prompt": [300] * 2_000_000, "echo": True}),
    "ids to /detokenize, 2M": LargeBody(
        "/detokenize", lambda: {"tokens": [9] * 2_000_000}, "limit"
    ),
    "numbers in a message, 2M": chat(VALUES, lambda: {"messages": [HI | {"a": [1] * 2_000_000}]}),
    "prompts, 2M": completion(VALUES, lambda: {"prompt": ["a"] * 2_000_000}),
    "prompts, 250k": completion("limit of 1024", lambda: {"prompt": ["a"] * 250_000}),
    "messages, 250k": chat(VALUES, lambda: {"messages": [HI] * 250_000}),
    "messages, 80k": chat("10000", lambda: {"messages": [HI] * 80_000}),
    "messages with calls, 10k": chat(
        CONTEXT,
        lambda: {
            "messages": tool_calls(1, arguments="{}")["messages"] * 9999
            + [HI | {"content": "1" * 140_000}]
        },
    ),
    "tools, 180k": chat(VALUES, lambda: tools(180_000)),
    "tools, 15k": chat("128", lambda: tools(15_000)),
    "values in a tool, 250k": chat("65536", lambda: tools(1, parameters={"enum": [1] * 250_000})),
    "slow pattern": chat(
        "to compile", lambda: tools(1, strict=True, parameters={"pattern": r"\w\d\s" * 2000})
    ),
    "stop strings, 2M": completion(VALUES, lambda: {"stop": ["a"] * 2_000_000}),
    "stop strings, 250k": completion("64", lambda: {"stop": ["a"] * 250_000}),
    "logit_bias, 700k": completion(VALUES, lambda: {"logit_bias": numbered_keys(700_000)}),
    "logit_bias, 250k wrong": completion(
        "1024", lambda: {"logit_bias": numbered_keys(250_000, "a")}
    ),
    "unknown fields, 250k": completion("not supported", lambda: numbered_keys(250_000)),
    "unknown options, 250k": completion("1024", lambda: {"stream_options": numbered_keys(250_000)}),
    "nesting, 4M": LargeBody("/v1/completions", lambda: "[" * 4_000_000, VALUES),
    "nesting, 250k": LargeBody("/v1/completions", lambda: "[" * 250_000, "deeper than 64"),
    "nesting in arguments": chat("deeper", lambda: tool_calls(1, arguments="[" * 99 + "]" * 99)),
    "schema, 120k properties": completion(
        "131072", lambda: {"guided_json": {"properties": numbered_keys(120_000, {"type": "null"})}}
    ),
    "schema as text, 8M": completion(
        "131072", lambda: {"structured_outputs": {"json": empty_lists(2_700_000)}}
    ),
    "choices, 250k wrong": completion(
        "131072", lambda: {"structured_outputs": {"choice": [1] * 250_000}}
    ),
}
