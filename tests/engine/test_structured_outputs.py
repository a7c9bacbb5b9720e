import json
import re
from typing import Literal

import jsonschema_rs
import pydantic
import pytest

from jaxinfer import SamplingParams, StructuredOutputsParams
from jaxinfer.engine.cluster import messages
from jaxinfer.outputs import finished_samples
from jaxinfer.scheduler.batch import Batch, Chunk, Decodes, NewPages, NewSequence
from tests.support import models, tokenizers

LINKS = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(3000)}
CHAIN = {"$ref": "#/$defs/0", "$defs": LINKS | {"3000": {}}}


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "狗"]
    name: str = pydantic.Field(max_length=3)
    legs: list[bool] = pydantic.Field(max_length=2)


def outputs(llm, form, **fields):
    params = SamplingParams(structured_outputs=form, **{"n": 5, "seed": 0} | fields)
    return llm.generate("a", params, use_tqdm=False)[0].outputs


@pytest.fixture(scope="module", params=[tokenizers.byte_level, tokenizers.sentencepiece])
def llm(request, make_llm, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grammar")
    return make_llm(models.save(tiny_model, folder, request.param(tokenizers.TEMPLATE)))


def test_a_random_model_keeps_to_each_kind_of_form(llm):
    for sample in outputs(llm, StructuredOutputsParams(json=Pet)):
        jsonschema_rs.validate(Pet.model_json_schema(), json.loads(sample.text))
        assert sample.finish_reason == "stop"
    pattern = r"\d{2} (one|two)/[é中]{1,3}"
    assert all(re.fullmatch(pattern, x.text) for x in outputs(llm, {"regex": pattern}))
    choices = ["a", "a b", ' "q"\\\n', "😀\x7f"]
    assert {x.text for x in outputs(llm, {"choice": choices}, n=40, temperature=9)} == set(choices)
    closing = {llm.get_tokenizer().encode("}")[-1]: 50}
    assert outputs(llm, {"json_object": True}, logit_bias=closing)[0].text == "{}"


def test_only_a_whole_output_may_end(llm):
    eager = {"logit_bias": {tokenizers.END_OF_TURN: 99}, "n": 1}
    (sample,) = outputs(llm, {"regex": "x{3,6}"}, **eager)
    assert (sample.text, sample.token_ids[-1]) == ("xxx", tokenizers.END_OF_TURN)
    assert outputs(llm, {"regex": "x{3,6}"}, min_tokens=5, **eager)[0].text == "xxxxx"
    assert outputs(llm, {"regex": "x{3,6}"}, ignore_eos=True, **eager)[0].text == "xxxxxx"
    assert outputs(llm, {"regex": "x{3}"}, max_tokens=3)[0].finish_reason == "stop"
    assert outputs(llm, {"regex": "x{3}"}, max_tokens=2)[0].finish_reason == "length"


@pytest.mark.parametrize(
    "settings",
    [{"kv_cache_memory_bytes": 20_000}, {"speculative_config": {"method": "ngram"}}],
    ids=["preemption", "speculation"],
)
def test_a_grammar_and_its_neighbours_are_as_they_are_alone(
    make_llm, tiny_llm, tiny_model, settings
):
    form = {"regex": "(ab|cd){12}"}
    params = [SamplingParams(n=2, seed=1, logprobs=1, structured_outputs=form), models.greedy(24)]
    busy = make_llm(**settings)
    results = busy.generate(["abab", "abab"], params, use_tqdm=False)
    alone = [tiny_llm.generate("abab", own, use_tqdm=False)[0] for own in params]
    assert models.samples(results) == models.samples(alone)
    assert busy.stats().preemptions or "speculative_config" in settings
    models.assert_matches(tiny_model, results[0], is_greedy=False)


@pytest.mark.parametrize(
    ("form", "problem"),
    [
        ({}, "give one of"),
        ({"regex": "a", "choice": ["a"]}, "not regex and choice"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"type": "wrong"}}, "wrong"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#"}}, "structured_outputs"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "(" * 5000 + "a" + ")" * 5000}, "nest"),
        ({"json": CHAIN}, "nested too deeply"),
        ({"regex": ""}, "only empty"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_form_is_refused_before_any_work(tiny_llm, form, problem):
    before = tiny_llm.stats().computed_tokens
    with pytest.raises(ValueError, match=problem):
        tiny_llm.generate(["a", "b"], [SamplingParams(), SamplingParams(structured_outputs=form)])
    assert tiny_llm.stats().computed_tokens == before


def test_a_grammar_that_turns_costly_fails_alone(tiny_llm, monkeypatch):
    params = [SamplingParams(structured_outputs={"regex": "[ab]{9}"}), models.greedy(4)]
    deltas = tiny_llm.stream(["a", "b"], params)
    monkeypatch.setattr("jaxinfer.text.grammar.MASK_SECONDS", -1)
    samples = {delta.request_id: sample for delta, sample in finished_samples(deltas)}
    assert "for one token" in samples["0"].error and samples["1"].finish_reason == "length"


def test_a_mask_reaches_the_other_hosts():
    batch = Batch(
        Decodes([1], [5], [-1]),
        [Chunk(0, 0, [1], samples=True)],
        [NewSequence(0, SamplingParams(seed=2**63), stop_ids=frozenset({2}))],
        [NewPages(0, 0, 0, [3])],
        masks={0: bytes(range(256))},
    )
    order = messages.Launch(0, batch)
    assert messages.ORDER_JSON.validate_json(messages.ORDER_JSON.dump_json(order)) == order
