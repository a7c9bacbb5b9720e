"""A model that speaks Harmony, as gpt-oss does, behind the server and in a run."""

import json
import re
from types import SimpleNamespace

import pytest

from jaxinfer.engine.weightless import WeightlessModel
from jaxinfer.experiments.requests import RequestBuilder
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.verify.answers import _unexpected_special_ids
from tests.support import harmony, tokenizers
from tests.support.harmony import ANSWER, ARGUMENTS, NEXT, THOUGHT
from tests.support.server import HI, serving

pytestmark = pytest.mark.quick

ONE = {"properties": {"x": {"const": 1}}, "required": ["x"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": ONE}}]
JSON = {"type": "json_schema", "json_schema": {"name": "one", "schema": ONE | {"type": "object"}}}
BODY = {"messages": HI, "max_tokens": 90, "logprobs": True} | harmony.IN_ORDER
THINKS = f"<|channel|>analysis<|message|>{THOUGHT}{NEXT}"
SAYS = "<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return harmony.save_model(tmp_path_factory.mktemp("harmony"))


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as server:
        yield server


def biased(server, **biases):
    ids = server.llm.tokenizer.hf.convert_tokens_to_ids
    words = {"thought": THOUGHT, "answer": ANSWER}
    return {"logit_bias": {ids(words.get(word, word)): bias for word, bias in biases.items()}}


def reply(server, **fields):
    """Returns the parts of the message, and all that the model wrote. A stream must agree."""
    (choice,) = server.answer(BODY | fields)["choices"]
    message = choice["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in server.chunks(BODY | fields)]
    for name in ("reasoning", "content"):
        assert "".join(delta.get(name) or "" for delta in deltas) == (message.get(name) or "")
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
    assert len(deltas[-1].get("tool_calls", ())) == len(calls)
    written = "".join(entry["token"] for entry in choice["logprobs"]["content"])
    return (message.get("reasoning"), message["content"], calls, choice["finish_reason"]), written


def test_the_model_thinks_past_end_and_stops_at_return(server):
    parts, written = reply(server)
    assert parts == (THOUGHT, ANSWER, [], "stop")
    assert written == f"{THINKS}{SAYS}{ANSWER}<|return|>"
    assert server.answer(BODY)["usage"]["completion_tokens_details"]["reasoning_tokens"] == 5


def test_a_call_is_returned_and_can_be_sent_back(server):
    fields = {"tools": TOOLS} | biased(server, final=-50, answer=-50)
    parts, written = reply(server, **fields)
    assert parts == (THOUGHT, None, [("add", ARGUMENTS)], "tool_calls")
    assert written.endswith("<|call|>")
    history = [*HI, server.answer(BODY | fields)["choices"][0]["message"]]
    prompt = server.answer({"messages": history, "tools": TOOLS}, "/tokenize")["prompt"]
    assert f"{THINKS} to=functions.add<|channel|>commentary json<|message|>{ARGUMENTS}" in prompt


def test_stops_and_the_answers_limit_skip_thoughts_and_headers(server):
    assert reply(server, stop=["final", "m", "."])[0] == (THOUGHT, "Four", [], "stop")
    parts, _ = reply(server, max_answer_tokens=1)
    assert parts == (THOUGHT, ANSWER, [], "length")


def test_a_budget_ends_the_thought_and_allows_no_other(server):
    keeps_thinking = biased(server, analysis=9, **{"<|end|>": -50})
    (_, _, _, ending), written = reply(server, thinking_token_budget=1, **keeps_thinking)
    assert (written, ending) == (f"{THINKS}{SAYS}{ANSWER}<|return|>", "stop")


def test_with_no_effort_there_is_no_thought_but_there_may_be_a_call(server):
    fields = {"reasoning_effort": "none", "tools": TOOLS}
    parts, _ = reply(server, **fields, **biased(server, final=-50, answer=-50, thought=-50))
    assert parts == (None, None, [("add", ARGUMENTS)], "tool_calls")
    prompt = server.answer({"messages": HI} | fields, "/tokenize")["prompt"]
    assert prompt.startswith("<|start|>system<|message|>low")


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["alone", "beside tools"])
@pytest.mark.parametrize(("bias", "thought"), [(9, THOUGHT), (-9, None)])
def test_a_schema_binds_the_final_message(server, tools, bias, thought):
    parts, written = reply(
        server, response_format=JSON, tools=tools, **biased(server, analysis=bias)
    )
    assert parts == (thought, ARGUMENTS, [], "stop")
    assert written == THINKS * bool(thought) + SAYS + ARGUMENTS


def test_a_forced_call_follows_the_thought_with_the_models_own_header(server):
    parts, written = reply(server, tools=TOOLS, tool_choice="required")
    assert parts == (THOUGHT, None, [("add", ARGUMENTS)], "tool_calls")
    header = "<|channel|>commentary to=functions.add <|constrain|>json<|message|>"
    assert written == THINKS + header + ARGUMENTS


def test_a_tool_whose_name_fits_no_header_is_forced_as_json(server):
    tools = [{"type": "function", "function": {"name": "a b", "parameters": ONE}}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    assert reply(server, **fields)[0] == (THOUGHT, None, [("a b", ARGUMENTS)], "tool_calls")


def test_whatever_is_sampled_a_structured_output_that_stops_has_its_form(server):
    markers = dict.fromkeys([*harmony.SPECIAL, "<|end|>", "analysis"], 4)
    noisy = {"temperature": 2, "n": 4, "seed": 0, "top_k": -1, "logprobs": False}
    body = BODY | noisy | biased(server, **markers) | {"guided_regex": "[ab]{3}"}
    messages = [x["message"] for x in server.answer(body | {"thinking_token_budget": 3})["choices"]]
    assert all(re.fullmatch("[ab]{3}", message["content"]) for message in messages)
    assert len({message.get("reasoning") for message in messages}) > 1


def test_verify_takes_no_header_for_a_missing_stop_id(server):
    tokenizer = server.llm.tokenizer
    inputs = SimpleNamespace(tokenizer=tokenizer, vocabulary=tokenizer.vocabulary)
    tokens = tokenizer.encode(f"{THINKS}<|constrain|>{SAYS}<|a|>", False)
    found = _unexpected_special_ids(SimpleNamespace(input_processor=inputs), tokens)
    assert found == [tokenizers.SPECIAL_A]


def test_choices_are_scored_in_the_final_channel(folder, tmp_path):
    row = {"prompt": "2+2?", "choices": ["3", "4"], "answer": "B"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    task = {"name": "multiple_choice", "input": tmp_path / "rows.jsonl", "answer_prefix": ""}
    config = RunConfig(engine={"model": folder}, task=task | {"chat": True}, output_dir="unused")
    model = WeightlessModel(config.engine)
    builder = RequestBuilder(config, model)
    request = builder.build(next(builder.rows()))
    assert request.prompt.text.endswith(NEXT + SAYS)
    endings = [model.get_tokenizer().decode(each.token_ids) for each in request.continuations]
    assert endings == ["3", "4"]
