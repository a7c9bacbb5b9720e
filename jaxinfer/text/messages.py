"""Checking a conversation, and giving each message the one form that templates expect."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jaxinfer.utils.errors import brief

Conversation = Sequence[Mapping[str, Any]]
Message = dict[str, Any]
# Clients and templates each use one of these names for a past turn's thought.
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")


def plain_messages(messages: Conversation) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError(f"a conversation is a list of one or more messages, not {brief(messages)}")
    return [_plain_message(message) for message in messages]


def _plain_message(given: Any) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError(f"a message needs a 'role' and a 'content', not {brief(given)}")
    message = dict(given)
    if calls := message.pop("tool_calls", None):  # Some templates test for the key alone.
        if not isinstance(calls, list | tuple):
            raise ValueError(f"a message's 'tool_calls' must be a list, not {brief(calls)}")
        message["tool_calls"] = list(map(_plain_call, calls))
    content = message.get("content")
    if message["role"] == "assistant":
        content = "" if content is None else content
        if thought := next(filter(None, map(message.get, REASONING_KEYS)), None):
            message |= dict.fromkeys(REASONING_KEYS, _plain_text(thought, "reasoning"))
    return message | {"content": _plain_text(content, "content")}


def _plain_text(value: Any, key: str) -> str:
    """Joins OpenAI's text parts, which most templates would print as a Python list."""
    if isinstance(value, list):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in value]
        if all(isinstance(part, str) for part in parts):
            value = "\n".join(map(str, parts))
    if not isinstance(value, str):
        raise ValueError(f"a message's {key!r} must be text, not {brief(value)}")
    return value


def with_thought_chunk(message: Message) -> Message:
    """Moves a past turn's thought into its content, where Mistral's templates look for it."""
    if message["role"] != "assistant" or not message.get("reasoning"):
        return message
    thought = {"type": "thinking", "thinking": message["reasoning"]}
    rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return rest | {"content": [thought, {"type": "text", "text": message["content"]}]}


def function_of(call: Any) -> Any:
    """transformers also takes a call without OpenAI's wrapper."""
    return call.get("function", call) if isinstance(call, Mapping) else None


def with_arguments(call: Message, arguments: Any) -> Message:
    function = {**function_of(call), "arguments": arguments}
    return {**call, "function": function} if "function" in call else function


def _plain_call(call: Any) -> Message:
    """Parses the arguments, since most templates print them as JSON. Other text stays text."""
    function = function_of(call)
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError(f"a tool call needs a 'function' with a 'name', not {brief(call)}")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments.strip() or "{}")
    return with_arguments(call, {} if arguments is None else arguments)
