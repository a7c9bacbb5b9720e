"""Giving a chat template past calls and their results in a form that it really prints.

Left alone, many templates fail on them, and others leave them out without a word.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxinfer.text.messages import function_of, with_arguments
from jaxinfer.text.tool_calls.syntax import Call, Json
from jaxinfer.text.tool_calls.template_probe import ToolSupport
from jaxinfer.text.tool_calls.values import as_json


def has_tool_turns(messages: Sequence[Mapping[str, Any]]) -> bool:
    return any(message["role"] == "tool" or message.get("tool_calls") for message in messages)


def adapt_history(messages: Sequence[Json], support: ToolSupport) -> list[Json]:
    adapted: list[Json] = []
    follows_result = False
    for message in messages:
        role = message["role"]
        is_hidden_result = role == "tool" and not support.shows_results
        if message.get("tool_calls"):
            adapted.append(_adapt_calls(message, support))
        elif follows_result and (is_hidden_result or role == "user"):
            # Such templates often insist that the two speakers take turns.
            adapted[-1]["content"] += "\n\n" + message["content"]
        elif is_hidden_result:
            adapted.append({"role": "user", "content": message["content"]})
        else:
            adapted.append(message)
        follows_result = is_hidden_result
    return adapted


def with_calls_in_content(message: Json, support: ToolSupport) -> Json:
    """Returns the turn as the model would have written it."""
    functions = map(function_of, message["tool_calls"])
    calls = [Call(function["name"], _as_mapping(function["arguments"])) for function in functions]
    parts = [message["content"], support.written_format.write(calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, parts))}


def _adapt_calls(message: Json, support: ToolSupport) -> Json:
    calls = message["tool_calls"]
    if (
        support.argument_form is None
        or (len(calls) > 1 and not support.writes_several_calls)
        or (message["content"] and not support.writes_calls_beside_text)
    ):
        return with_calls_in_content(message, support)
    if support.argument_form == "text":
        calls = list(map(_with_json_text, calls))
    return message | {"tool_calls": calls}


def _with_json_text(call: Json) -> Json:
    arguments = function_of(call)["arguments"]
    # Text that is left was not valid JSON, and stays as it came.
    return call if isinstance(arguments, str) else with_arguments(call, as_json(arguments))


def _as_mapping(arguments: Any) -> Json:
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}
