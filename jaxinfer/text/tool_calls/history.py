"""Giving a chat template past calls and their results in a form that it really prints.

Left alone, many templates fail on them, and others leave them out without a word.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from jaxinfer.text.messages import REASONING_KEYS, function_of, with_arguments
from jaxinfer.text.tool_calls.syntax import Call, Json
from jaxinfer.text.tool_calls.template_probe import ToolSupport
from jaxinfer.text.tool_calls.values import as_json


def has_tool_turns(messages: Sequence[Mapping[str, Any]]) -> bool:
    return any(message["role"] == "tool" or message.get("tool_calls") for message in messages)


def adapt_history(messages: Sequence[Json], support: ToolSupport) -> list[Json]:
    if support.written_format.ends_turn:
        messages = list(_with_one_call_a_turn(messages))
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


def with_descriptions(tools: Sequence[Any]) -> list[Any]:
    """A tool's description is optional, but some templates fail without one."""
    return [
        {**tool, "function": {"description": "", **tool["function"]}}
        if isinstance(tool, Mapping) and isinstance(tool.get("function"), Mapping)
        else tool
        for tool in tools
    ]


def written_calls(message: Json, support: ToolSupport) -> str:
    """Returns the turn's calls as the model would have written them."""
    functions = map(function_of, message["tool_calls"])
    calls = [Call(function["name"], _as_mapping(function["arguments"])) for function in functions]
    return support.written_format.write(calls)


def _with_one_call_a_turn(messages: Sequence[Json]) -> Iterator[Json]:
    """Gives each call a turn of its own, followed by its result."""
    position = 0
    while position < len(messages):
        turn = messages[position]
        position += 1
        if len(turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results = list(takewhile(lambda message: message["role"] == "tool", messages[position:]))
        position += len(results)
        ids = [call.get("id") for call in turn["tool_calls"]]
        for call in turn["tool_calls"]:
            yield turn | {"tool_calls": [call]}
            turn = {"role": "assistant", "content": ""}
            if result := _result_of(call, results, ids):
                results.remove(result)
                yield result
        yield from results


def _result_of(call: Json, results: list[Json], call_ids: list[Any]) -> Json | None:
    """Results that name no call are taken in their order."""
    own = [result for result in results if result.get("tool_call_id") == call.get("id")]
    unclaimed = [result for result in results if result.get("tool_call_id") not in call_ids]
    return next(iter(own or unclaimed), None)


def _with_calls_in_content(message: Json, support: ToolSupport) -> Json:
    parts = [message["content"], written_calls(message, support)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, parts))}


def _adapt_calls(message: Json, support: ToolSupport) -> Json:
    calls = message["tool_calls"]
    if (
        support.argument_form is None
        or (len(calls) > 1 and not support.writes_several_calls)
        or (message["content"] and not support.writes_calls_beside_text)
    ):
        return _with_calls_in_content(message, support)
    if message["content"] and not support.writes_text_before_results:
        thought = "\n".join(filter(None, [message.get("reasoning"), message["content"]]))
        message = message | dict.fromkeys(REASONING_KEYS, thought) | {"content": ""}
    if support.argument_form == "text":
        calls = list(map(_with_json_text, calls))
    return message | {"tool_calls": calls}


def _with_json_text(call: Json) -> Json:
    arguments = function_of(call)["arguments"]
    # Text that is left was not valid JSON, and stays as it came.
    return call if isinstance(arguments, str) else with_arguments(call, as_json(arguments))


def _as_mapping(arguments: Any) -> Json:
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}
