import json
import math
import random
import time

import numpy as np
import pytest
import transformers
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

from jaxinfer import BeamSearchParams, Logprob, SamplingParams
from jaxinfer.server import logprobs
from tests.support import models, tokenizers
from tests.support.server import HI, saying


@pytest.fixture(scope="module")
def llm(make_llm, served_folder):
    return make_llm(served_folder)


def test_chat_gives_the_python_apis_samples_and_transformers_logprobs(server, llm, tiny_model):
    fields = {"n": 3, "seed": 5, "top_p": 0.9, "presence_penalty": 1}
    extra = {"top_k": -1, "min_p": 0.01, "repetition_penalty": 1.1, "ignore_eos": True}
    (expected,) = llm.chat(HI, SamplingParams(max_tokens=6, **fields, **extra), use_tqdm=False)
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    raw = server.openai.chat.completions.with_raw_response.create(
        model="tiny", messages=parts, max_completion_tokens=6, logprobs=True, top_logprobs=2,
        user="a", extra_body=extra, **fields,
    )  # fmt: skip
    answer = ChatCompletion.model_validate_json(raw.text)

    assert len({choice.message.content for choice in answer.choices}) == 3
    prompt = expected.prompt_token_ids
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 18)
    for choice, sample in zip(answer.choices, expected.outputs, strict=True):
        assert (choice.message.content, choice.finish_reason) == (sample.text, "length")
        rows = models.reference_logprobs(tiny_model, prompt + sample.token_ids)[len(prompt) - 1 :]
        for entry, token, row in zip(choice.logprobs.content, sample.token_ids, rows, strict=False):
            found = [entry.logprob, *(top.logprob for top in entry.top_logprobs)]
            np.testing.assert_allclose(found, [row[token], *np.sort(row)[:-3:-1]], atol=1e-3)


@pytest.mark.parametrize("prompt", [["ab", "中"], [[1, 20, 21], [1, 30]]])
def test_a_batch_numbers_its_choices_by_prompt_then_sample(server, llm, prompt):
    fields = {"n": 2, "best_of": 3, "seed": 1, "max_tokens": 4}
    results = llm.generate(prompt, SamplingParams(**fields), use_tqdm=False)
    answer = Completion.model_validate(server.answer({"prompt": prompt} | fields))
    expected = [sample.text for result in results for sample in result.outputs]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert answer.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)


@pytest.mark.parametrize("seed", range(8))
def test_a_stream_adds_up_to_the_whole_answer_and_has_no_empty_piece(server, seed):
    rng = random.Random(seed)
    body = {"n": 2, "seed": seed, "max_tokens": 40, "temperature": 3, "logprobs": True}
    body |= {"stop": [letter + "\0" for letter in "abcdefghijklmnopqrstuvw"] + rng.sample("xyz", 2)}
    body |= {"include_stop_str_in_output": seed > 3, "skip_special_tokens": seed % 4 > 1}
    is_chat = seed % 2
    body |= {"messages": HI} if is_chat else {"prompt": "é中", "echo": seed % 3 == 0}
    whole = server.answer(body)
    *chunks, last = server.chunks(body | {"stream_options": {"include_usage": True}})

    assert last["choices"] == [] and all(chunk["usage"] is None for chunk in chunks)
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    for choice in whole["choices"]:
        pieces = [x for chunk in chunks for x in chunk["choices"] if x["index"] == choice["index"]]
        if is_chat:
            assert chunks[choice["index"]]["choices"] == [opening := pieces.pop(0)]
            assert opening["delta"] == {"role": "assistant", "content": ""}
        texts = [x["delta"].get("content", "") if is_chat else x["text"] for x in pieces]
        assert "".join(texts) == (choice["message"]["content"] if is_chat else choice["text"])
        assert all(texts[:-1])
        reasons = [piece["finish_reason"] for piece in pieces]
        assert reasons == [None] * (len(pieces) - 1) + [choice["finish_reason"]]
        if is_chat:
            tokens = [x["token"] for piece in pieces for x in piece["logprobs"]["content"]]
            assert tokens == [x["token"] for x in choice["logprobs"]["content"]]
            assert all(map(ChatCompletionChunk.model_validate, chunks))
        else:
            for key in ("tokens", "text_offset"):
                joined = [x for piece in pieces for x in piece["logprobs"][key]]
                assert joined == choice["logprobs"][key]


def test_a_character_of_three_tokens_is_sent_once_and_whole(server, monkeypatch):
    tokens = tokenizers.byte_level().encode("中", add_special_tokens=False)
    engine, step = server.llm._engine, server.llm._engine.step
    monkeypatch.setattr(engine, "step", lambda inbox: time.sleep(0.05) or step(inbox))  # no merging
    chunk = server.chunks({"prompt": "a", "logprobs": 0} | saying(*tokens))[0]
    assert chunk["choices"][0]["text"] == "中"
    names = chunk["choices"][0]["logprobs"]["tokens"]
    assert names[:3] == ["bytes:\\xe4", "bytes:\\xb8", "bytes:\\xad"]


def test_echo_without_output_scores_the_prompt(server, tiny_model):
    answer = server.answer({"prompt": "a中b", "echo": True, "max_tokens": 0, "logprobs": 1})
    (choice,) = answer["choices"]
    tokens = tokenizers.byte_level().encode("a中b")
    columns = choice["logprobs"]
    rows = models.reference_logprobs(tiny_model, tokens)
    assert (choice["text"], choice["finish_reason"]) == ("a中b", "length")
    assert answer["usage"]["completion_tokens"] == 0
    assert columns["text_offset"] == [0, 0, 1, 1, 1, 2]
    assert columns["token_logprobs"][0] is columns["top_logprobs"][0] is None
    expected = rows[range(5), tokens[1:]]
    np.testing.assert_allclose(columns["token_logprobs"][1:], expected, atol=1e-3)
    best = [max(top.values()) for top in columns["top_logprobs"][1:]]
    np.testing.assert_allclose(best, rows[:5].max(axis=1), atol=1e-3)


def test_logprobs_are_finite_when_a_filter_drops_the_other_tokens(server):
    body = {"prompt": "ab", "echo": True, "logprobs": 5, "top_k": 1, "max_tokens": 3}
    tops = server.answer(body)["choices"][0]["logprobs"]["top_logprobs"][1:]
    assert len(tops) == 5 and all(len(top) >= 5 for top in tops)
    assert all(-30 < value < 0 for top in tops for value in top.values())
    overflowed = {9: Logprob(-math.inf, 2, "")}
    assert logprobs.chat_entry(server.llm, 9, overflowed, 1)["logprob"] == -9999
    assert logprobs.by_id([None, overflowed])[1]["9"]["logprob"] == -9999


def test_beam_search_gives_the_python_apis_beams(server, llm):
    params = BeamSearchParams(3, 5, length_penalty=0.5, early_stopping=True)
    results = llm.beam_search(["a", "bc"], params, use_tqdm=False)
    body = {"use_beam_search": True, "n": 2, "best_of": 3, "max_tokens": 5, "temperature": 0}
    body |= {"prompt": ["a", "bc"], "length_penalty": 0.5, "early_stopping": True, "logprobs": 1}
    choices = server.answer(body)["choices"]
    beams = [beam for result in results for beam in result.sequences[:2]]
    assert [choice["text"] for choice in choices] == [beam.output_text for beam in beams]
    totals = [sum(choice["logprobs"]["token_logprobs"]) for choice in choices]
    assert totals == pytest.approx([beam.cum_logprob for beam in beams], abs=1e-3)


def test_tokenize_shows_what_the_template_renders(server, served_folder):
    hf = transformers.AutoTokenizer.from_pretrained(served_folder)
    body = {"messages": HI, "add_generation_prompt": False, "chat_template_kwargs": {"note": "!"}}
    shown = server.answer(body, "/tokenize")
    options = {"add_generation_prompt": False, "note": "!"}
    assert shown["prompt"] == hf.apply_chat_template(HI, tokenize=False, **options)
    assert shown["tokens"] == hf.apply_chat_template(HI, return_dict=False, **options)
    assert server.answer({"tokens": shown["tokens"]}, "/detokenize") == {"prompt": shown["prompt"]}
    assert server.answer(body | {"max_tokens": 1})["usage"]["prompt_tokens"] == shown["count"]
    assert server.answer({"prompt": "hi"}, "/tokenize")["tokens"] == hf.encode("hi")


def test_the_generation_config_fills_in_what_a_request_leaves_out(server, monkeypatch):
    monkeypatch.setattr(server.llm, "default_sampling", SamplingParams(top_k=1, max_tokens=3))
    body = {"prompt": "a", "n": 2, "ignore_eos": True, "top_k": None}
    first, second = (answer := server.answer(body))["choices"]
    assert (first["text"], answer["usage"]["completion_tokens"]) == (second["text"], 6)
    first, second = server.answer(body | {"top_k": -1, "max_tokens": 9})["choices"]
    assert first["text"] != second["text"]
    assert server.answer(body | {"use_beam_search": True})["usage"]["completion_tokens"] == 6


def test_fields_that_ask_for_nothing_are_accepted(server):
    off = {"logprobs": False, "stop": "", "priority": 0, "bad_words": [], "anything": None}
    assert server.answer({"prompt": "a", "max_tokens": 1} | off)["choices"][0]["logprobs"] is None


def test_models_metrics_and_the_openapi_page(server):
    def generated():
        families = text_string_to_metric_families(server.client.get("/metrics").text)
        return next(x for x in families if x.name == "jaxinfer_generated_tokens").samples[0].value

    before = generated()
    server.answer({"prompt": "a", "max_tokens": 5, "ignore_eos": True})
    assert generated() == before + 5
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert server.openai.models.retrieve("tiny").max_model_len == 128
    assert "/v1/completions" in server.client.get("/openapi.json").json()["paths"]
    assert server.client.get("/docs").status_code == 200


def nest(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def strict_tool(schema):
    return {"type": "function", "function": {"name": "f", "strict": True, "parameters": schema}}


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]
REFUSED = [
    ({"temperature": -1}, "temperature", "not -1"),
    ({"temprature": 1}, "temprature", "did you mean 'temperature'"),
    ({"n": 129}, "n", "128, not 129"),
    ({"prompt": ["a"] * 3, "n": 128}, "prompt", "limit of 304"),
    ({"prompt": "a" * 200}, "prompt", "201 tokens, but max_model_len is 128"),
    ({"prompt": ["a", [999]]}, "prompt", "input 1: the prompt has the token id 999"),
    ({"prompt": [-1], "echo": True}, "prompt", "token id -1"),
    ({"prompt": [1, "a"]}, "prompt", "should be text"),
    ({"prompt": []}, "prompt", "empty"),
    ({"max_tokens": 127}, "max_tokens", "128 tokens and the prompt has 2, which leaves 126"),
    ({"min_tokens": 127}, "min_tokens", "leaves 126"),
    ({"logprobs": 21}, "logprobs", "20, not 21"),
    ({"stop": ["a"] * 65}, "stop", "64"),
    ({"stop": "a" * 257}, "stop.0", "256"),
    ({"stop_token_ids": [999]}, "stop_token_ids", "999"),
    ({"logit_bias": {"999": 1}}, "logit_bias", "999"),
    ({"priority": "high"}, "priority", "integer"),
    ({"cache_salt": ""}, "cache_salt", "at least 1"),
    ({"cache_salt": "a" * 1025}, "cache_salt", "1024"),
    ({"suffix": "a"}, "suffix", "not supported"),
    ({"length_penalty": 2}, "length_penalty", "use_beam_search"),
    ({"use_beam_search": True, "stop": "a"}, "stop", "use_beam_search"),
    ({"use_beam_search": True, "n": 20}, "n", "at most 18"),
    ({"guided_regex": "("}, "guided_regex", "unclosed"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex", "keep one"),
    ({"guided_json": {"const": "a" * 200_000}}, "guided_json", "131072"),
    ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json", "uniqueItems"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
    ({"metadata": nest(64)}, None, "deeper than 64"),
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": [{"role": "king", "content": "a"}]}, "messages.0.role", "king"),
    ({"messages": [{"role": "user"}]}, "messages", "content"),
    ({"messages": IMAGE}, "messages.0.content", "image_url"),
    ({"messages": HI, "top_logprobs": 2}, "top_logprobs", "logprobs"),
    ({"messages": HI, "max_completion_tokens": 999}, "max_completion_tokens", "not 999"),
    ({"messages": HI, "chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
    (
        {"messages": HI, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        "chat_template_kwargs.chat_template",
        "not a variable",
    ),
    ({"messages": HI, "tools": [strict_tool({"allOf": [{"$ref": "#"}] * 41})]}, "tools", "of 40"),
    (
        {"messages": HI, "add_generation_prompt": True, "continue_final_message": True},
        "add_generation_prompt",
        "contradicts",
    ),
    ({"messages": HI, "tool_choice": "required"}, "tool_choice", "needs tools"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_names_its_field_and_numbers(server, stream):
    for fields, param, problem in REFUSED:
        body = fields if "messages" in fields else {"prompt": "a"} | fields
        response = server.post(body | {"stream": stream})
        assert response.status_code == 400, fields
        error = response.json()["error"]
        assert (error["type"], error["param"]) == ("invalid_request_error", param), error
        assert problem in error["message"] and len(error["message"]) < 400


@pytest.mark.parametrize("limit", ["MAX_PROMPT_LOGPROBS", "MAX_OUTPUT_LOGPROBS"])
def test_the_logprobs_of_one_request_are_bounded(server, monkeypatch, limit):
    monkeypatch.setattr(f"jaxinfer.server.output_size.{limit}", 12)
    body = {"prompt": "a", "echo": True, "n": 2, "max_tokens": 2}
    assert server.answer(body | {"logprobs": 2})
    assert "up to 16, and the limit is 12" in server.post(body | {"logprobs": 3}).text


def test_a_schema_cannot_name_a_file(server, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"const": 1}')
    schema = {"$ref": file.as_uri()}
    for fields in ({"guided_json": schema}, {"tools": [strict_tool(schema)]}):
        assert server.post({"messages": HI} | fields).status_code == 400


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b'{"prompt": "a", "max_tokens": 1', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": "a", "temperature": 1e999}', 400),
        (b'{"prompt": "a", "model": "other"}', 404),
        (b"[" * 100_000, 400),
        (b"[]", 400),
        (b"", 400),
        (b" " * (1 << 20) + b"{}", 413),
        ([b" " * (1 << 19)] * 3, 413),
        ('{"prompt": "é", "max_tokens": 1}'.encode("utf-8-sig"), 200),
        ('{"prompt": "é", "max_tokens": 1}'.encode("utf-16"), 200),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_bodies_as_bytes(server, content, status):
    headers = {"content-type": "application/json; charset=utf-8"}
    response = server.client.post("/v1/completions", content=content, headers=headers)
    assert response.status_code == status
    assert response.json()["choices" if status == 200 else "error"]


def test_wrong_routes_methods_and_types_get_the_same_shape(server):
    responses = {
        404: server.client.get("/v1/embeddings"),
        405: server.client.get("/v1/completions"),
        415: server.client.post("/v1/completions", data={"prompt": "a"}),
    }
    for status, response in responses.items():
        assert response.status_code == status
        assert response.json()["error"].keys() == {"message", "type", "param", "code"}
