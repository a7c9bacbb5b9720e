"""A model that thinks and then calls a tool, in Mistral's special tokens, behind the server."""

import json
import re

import pytest

from tests.support import scripted
from tests.support.server import HI, serving
from tests.support.tool_templates import TEMPLATES

pytestmark = pytest.mark.quick

CONSIDERED = ' [{"name": "add", "arguments": {"x": 9}}]'
THINKS = ["[THINK]", "Maybe.\n\n<tool_call>", CONSIDERED, "[/THINK]"]
THOUGHT = f"Maybe.\n\n<tool_call>{CONSIDERED}"
ANSWERS = ["Sure.", "[TOOL_CALLS]", "add", "[ARGS]", '{"x": 1}']
PARAMETERS = {"properties": {"x": {"type": "integer"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]
BODY = {"messages": HI, "temperature": 0, "max_tokens": 60}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    template, special = TEMPLATES["mistral args"]
    folder = scripted.save_scripted(
        tmp_path_factory.mktemp("thinker"),
        THINKS + ANSWERS,
        "{{ reasoning_effort }} {{ enable_thinking }} {{ tone }} " + template,
        [*special, "[THINK]", "[/THINK]"],
    )
    with serving(folder, {"default_chat_template_kwargs": {"tone": "calm"}}) as server:
        yield server


def reply(server, **fields):
    """Returns the message and the usage, having checked that a stream adds up to them."""
    answer = server.answer(BODY | fields)
    message = answer["choices"][0]["message"]
    *chunks, last = server.chunks(BODY | fields | {"stream_options": {"include_usage": True}})
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    for name in ("reasoning", "content"):
        assert "".join(delta.get(name) or "" for delta in deltas) == (message.get(name) or "")
    assert functions(deltas[-1]) == functions(message)
    thinking = answer["usage"]["completion_tokens_details"]
    assert last["usage"]["completion_tokens_details"] == thinking
    return message, thinking["reasoning_tokens"]


def functions(message):
    return [tuple(call["function"].values()) for call in message.get("tool_calls", ())]


def test_the_thought_comes_apart_and_its_call_is_not_returned(thinker):
    message, num_tokens = reply(thinker, tools=TOOLS)
    assert (message["reasoning"], message["content"], num_tokens) == (THOUGHT, "Sure.", 4)
    assert functions(message) == [("add", '{"x": 1}')]

    history = [*HI, message, {"role": "tool", "content": "2"}]
    prompt = thinker.answer({"messages": history}, "/tokenize")["prompt"]
    assert f"<|bot|>({THOUGHT}){''.join(ANSWERS)}<|end|>" in prompt


def test_a_forced_call_comes_after_the_thought_in_the_models_own_format(thinker):
    forced = {"tools": TOOLS, "tool_choice": "required", "logprobs": True}
    message, _ = reply(thinker, **forced)
    ((name, arguments),) = functions(message)
    assert (message["reasoning"], name, list(json.loads(arguments))) == (THOUGHT, "add", ["x"])
    tokens = thinker.answer(BODY | forced)["choices"][0]["logprobs"]["content"]
    assert "[/THINK][TOOL_CALLS]add[ARGS]" in re.sub(r"\s", "", "".join(x["token"] for x in tokens))


def test_a_clients_stop_is_for_the_content(thinker):
    message, _ = reply(thinker, stop=["\n\n", "."])
    assert (message["reasoning"], message["content"]) == (THOUGHT, "Sure")


def test_a_thought_that_is_cut_short_can_be_continued(thinker):
    message, num_tokens = reply(thinker, max_tokens=2, tools=TOOLS)
    assert (message["content"], functions(message), num_tokens) == ("", [], 2)
    rest, _ = reply(thinker, messages=[*HI, message], continue_final_message=True, tools=TOOLS)
    assert rest["content"] == "Sure." and rest["reasoning"]


def test_the_thought_can_be_hidden_or_turned_off(thinker):
    message, num_tokens = reply(thinker, include_reasoning=False)
    assert ("reasoning" in message, num_tokens) == (False, 4)
    message, num_tokens = reply(thinker, reasoning_effort="none")
    assert ("reasoning" in message, message["content"][:5], num_tokens) == (False, "Sure.", 2)


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({}, "  calm"),
        ({"reasoning_effort": "low"}, "low True calm"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"tone": "loud"}}, "none False loud"),
    ],
)
def test_the_template_gets_the_effort_and_the_default_variables(thinker, fields, start):
    assert thinker.answer({"messages": HI} | fields, "/tokenize")["prompt"].startswith(start)


def test_fields_that_change_no_answer_are_accepted(thinker):
    hint = {"cache_control": {"type": "ephemeral"}}
    fields = {
        "store": True, "verbosity": "low", "prompt_cache_retention": "24h", "request_id": "mine",
        "function_call": "none", "return_tokens_as_token_ids": False, "tools": [TOOLS[0] | hint],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "hi"} | hint]} | hint],
    }  # fmt: skip
    answer = thinker.answer(BODY | fields | hint)
    assert answer["id"] == "chatcmpl-mine"
    assert (
        answer["usage"]["prompt_tokens"]
        == (thinker.answer({"messages": HI, "tools": TOOLS}, "/tokenize")["count"])
    )
