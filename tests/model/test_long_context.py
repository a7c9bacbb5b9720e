"""RoPE scaling, windows and long prompts, against transformers."""

import ast
import re

import numpy as np
import pytest
import torch
import transformers
from scipy.special import log_softmax

from jaxinfer import LLM
from jaxinfer.checkpoint.model_config import make_spec
from jaxinfer.checkpoint.overrides import apply_overrides
from jaxinfer.nnx import Decoder
from tests.support import models
from tests.support.families import (
    DYNAMIC,
    FAMILIES,
    LENGTH_DEPENDENT,
    LLAMA3,
    YARN,
)
from tests.support.models import assert_matches, edit_json, greedy, random_prompt
from tests.support.tiers import ci_runs

TOLERANCE = 3e-3
PAGE_BYTES = 2 * 2 * 2 * 4 * 16 * 4

ROPES = {
    "linear": (DYNAMIC | {"rope_type": "linear"}, 32),
    "llama3 by 8": (LLAMA3, 128),
    "llama3 by 32": (LLAMA3 | {"factor": 32.0}, 128),
    "yarn, not counted in the positions": (YARN, 32),
    "yarn, counted": (YARN, 128),
    "yarn with its own attention factor": (YARN | {"attention_factor": 0.9}, 32),
    "yarn tuned": (YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}, 128),
    "yarn with mscale": (YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, 128),
}


def pin_rope(model, length):
    """Fixes transformers' length-dependent frequencies at those for `length` tokens."""
    rope = model.model.rotary_emb
    initialize = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS[rope.rope_type]
    rope.inv_freq, rope.attention_scaling = initialize(model.config, seq_len=length)
    rope.rope_type = "default"
    return model


@pytest.mark.parametrize(("rope", "positions"), ROPES.values(), ids=ROPES)
def test_rope_scaling(make_llm, tmp_path, rope, positions):
    model = models.random_model(rope_parameters=rope, max_position_embeddings=positions)
    llm = make_llm(models.save(model, tmp_path))
    assert llm.config.max_model_len == 128
    (result,) = llm.generate(random_prompt(100), greedy(1, prompt_logprobs=1))
    assert_matches(model, result, TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "drafts"),
    [("longrope", None), ("dynamic", {"method": "ngram", "prompt_lookup_min": 1})],
    ids=["longrope", "dynamic with drafts"],
)
def test_each_sequence_has_the_rope_of_its_own_length(make_llm, tmp_path, kind, drafts):
    short = models.random_model(**LENGTH_DEPENDENT[kind])
    long = models.random_model(**LENGTH_DEPENDENT[kind])
    if kind == "dynamic":
        pin_rope(long, 100)
    llm = make_llm(models.save(short, tmp_path), max_model_len=100, speculative_config=drafts)
    text = random_prompt(60)["prompt_token_ids"]
    # They share their first pages, and the output of those from 26 to 32 crosses.
    prompts = [text[:length] for length in (60, 5, 26, 31, 32, 33)]
    params = greedy(12, n=2, logit_bias={20: 30, 21: 30})
    for _ in ("computed", "from the prefix cache"):
        for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
            tokens = list(prompt)
            first, second = result.outputs
            assert first.token_ids == second.token_ids
            for token, entries in zip(second.token_ids, second.logprobs, strict=True):
                model = long if len(tokens) > 32 else short
                expected = models.reference_logprobs(model, tokens)[-1]
                found = [entry.logprob for entry in entries.values()]
                np.testing.assert_allclose(found, expected[list(entries)], atol=TOLERANCE)
                tokens.append(token)
    assert llm.stats().preemptions == 0
    assert bool(llm.stats().accepted_tokens) == bool(drafts)


def test_the_nnx_decoder_chooses_rope_as_transformers_does(tmp_path):
    model = models.random_model(**LENGTH_DEPENDENT["longrope"])
    decoder = Decoder(models.save(model, tmp_path))
    for length in (32, 33):
        tokens = random_prompt(length)["prompt_token_ids"]
        found = log_softmax(np.asarray(decoder(tokens)), axis=-1)
        np.testing.assert_allclose(found, models.reference_logprobs(model, tokens), atol=TOLERANCE)


@pytest.mark.parametrize(
    "scaling", [None, {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}]
)
def test_both_spellings_of_rope_give_the_same_logits(make_llm, tmp_path, scaling):
    rope = (YARN if scaling else {"rope_type": "default"}) | {"rope_theta": 1e6}
    model = models.random_model(rope_parameters=rope)
    request = random_prompt(90), greedy(1, prompt_logprobs=1)
    (new,) = make_llm(models.save(model, tmp_path)).generate(*request)
    edit_json(tmp_path / "config.json", rope_parameters=..., rope_theta=1e6, rope_scaling=scaling)
    assert make_llm(tmp_path).generate(*request) == [new]
    assert_matches(model, new, TOLERANCE)


@pytest.mark.parametrize("old_spelling", [True, False])
def test_an_undeclared_length_is_refused_with_an_override_that_works(
    make_llm, tmp_path, old_spelling
):
    base = {"rope_type": "default", "rope_theta": 1e6}
    models.save(models.random_model(rope_parameters=base, max_position_embeddings=32), tmp_path)
    if old_spelling:
        edit_json(tmp_path / "config.json", rope_parameters=..., rope_theta=1e6)
    with pytest.raises(ValueError, match="128 exceeds the 32 tokens") as refusal:
        make_llm(tmp_path, max_model_len=128)
    overrides = ast.literal_eval(re.search(r"hf_overrides=(.*)", str(refusal.value))[1])
    llm = make_llm(tmp_path, max_model_len=128, hf_overrides=overrides)
    extended = models.random_model(rope_parameters=YARN | {"rope_theta": 1e6})
    assert_matches(extended, llm.generate(random_prompt(100), greedy(1))[0], TOLERANCE)


def spec_with(config, overrides, max_model_len=None):
    values = apply_overrides(models.SHAPE | {"model_type": "llama"} | config, overrides)
    return make_spec(values, "auto", max_model_len)


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({"rope_parameters": DYNAMIC}, True),
        ({"rope_parameters": DYNAMIC | {"rope_type": "linear"}}, True),
        ({"rope_parameters": YARN}, True),
        (FAMILIES["gemma 2"], True),
        (FAMILIES["gemma 3"], False),
        (FAMILIES["phi 3"], False),
        (FAMILIES["llama 3"], False),
    ],
)
def test_the_suggested_override_slows_the_rotation_or_admits_that_it_does_not(config, scales):
    with pytest.raises(ValueError, match="hf_overrides") as refusal:
        spec_with(config, {}, 1001)
    overrides = ast.literal_eval(re.search(r"hf_overrides=(.*)", str(refusal.value))[1])
    before, after = spec_with(config, {}), spec_with(config, overrides, 1001)
    ropes = [spec.ropes[-1] for spec in (before, after)]
    slowest = [(own.extended_frequencies or own.frequencies)[-1] for own in ropes]
    assert after.max_length == 1001
    assert (slowest[1] < slowest[0]) == scales == ("poor output" not in str(refusal.value))


def test_a_partial_rope_override_keeps_the_rest():
    stretched = spec_with({"rope_parameters": YARN}, {"rope_scaling": {"factor": 8.0}})
    assert stretched == spec_with({"rope_parameters": YARN | {"factor": 8.0}}, {})
    gemma = spec_with(FAMILIES["gemma 3"], {"rope_theta": 16.0**8, "rope_local_base_freq": 4.0**8})
    assert [rope.frequencies[1] for rope in gemma.ropes] == [1 / 4, 1 / 16 / 8]


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (FAMILIES["mistral"], {"sliding_window": -1}, "sliding_window should be a positive"),
        (FAMILIES["mixtral"], {"num_experts_per_tok": 9}, "exceeds the number of experts"),
        ({}, {"rope_theta": "1e6"}, "rope_theta should be a positive"),
        ({}, {"rope_scaling": "yarn"}, "should be a mapping"),
        ({}, {"num_hidden_layers": 0}, "num_hidden_layers should be a positive"),
        ({"model_type": "opt"}, {"rope_theta": 1.0}, "'opt'.* is not supported"),
        (
            {"dual_chunk_attention_config": {"original_max_position_embeddings": 64}},
            {},
            "dual chunk",
        ),
    ],
)
def test_settings_that_cannot_be_right_are_refused(config, overrides, message):
    with pytest.raises(ValueError, match=message):
        spec_with(config, overrides, 100)


def test_window_edges_with_chunks_and_prefix_hits(make_llm, tmp_path):
    model = models.random_model("mistral", sliding_window=7)
    llm = make_llm(models.save(model, tmp_path), max_num_batched_tokens=5)
    tokens = random_prompt(40)["prompt_token_ids"]
    for length in range(6, 41):
        (result,) = llm.generate(tokens[:length], greedy(4))
        assert result.num_cached_tokens >= (length - 1) // 4 * 4 * (length > 6)
        assert_matches(model, result, TOLERANCE)


def test_windowed_requests_share_a_pool_far_shorter_than_any_of_them(make_llm, tmp_path):
    model = models.random_model("mistral", sliding_window=7)
    llm = make_llm(models.save(model, tmp_path), kv_cache_memory_bytes=5 * PAGE_BYTES)
    prompts = [random_prompt(length) for length in (100, 6, 60, 100)]
    for result in llm.generate(prompts, greedy(20, n=2)):
        assert_matches(model, result, TOLERANCE)
    assert llm.stats().pages_in_use == 0


def long_model(model_type="llama", **config):
    model = models.random_model(model_type, max_position_embeddings=131072, **config)
    model.set_attn_implementation("sdpa")  # eager attention would need gigabytes
    return model


@pytest.mark.optimized
def test_decode_crosses_8192_tokens(tmp_path):
    model = long_model()
    llm = LLM(models.save(model, tmp_path), max_model_len=16384)
    for result in llm.generate([random_prompt(8180), random_prompt(9)], greedy(24)):
        assert_matches(model, result, TOLERANCE)


@pytest.mark.slow
def test_16000_tokens_through_a_window_of_4096_and_a_pool_of_5120(tmp_path):
    model = long_model("mistral", sliding_window=4096)
    llm = LLM(models.save(model, tmp_path), kv_cache_memory_bytes=5120 // 4 * PAGE_BYTES)
    (result,) = llm.generate(random_prompt(16000), greedy(8, prompt_logprobs=0))
    assert_matches(model, result, TOLERANCE)


@pytest.mark.real_model
@pytest.mark.slow
@pytest.mark.parametrize("length", ci_runs([1024], [1024, 8000]))
def test_smollm2_on_a_long_prompt(length):
    lines = (f"Locker {n} holds {n * 7919 % 1000} coins." for n in range(1000))
    llm = LLM(models.SMOL, dtype="float32")
    tokens = llm.get_tokenizer().encode(" ".join(lines), verbose=False)[:length]
    assert len(tokens) == length
    (sample,) = llm.generate(tokens, greedy(8, logprobs=5))[0].outputs

    model = transformers.AutoModelForCausalLM.from_pretrained(models.SMOL, dtype=torch.float32)
    with torch.no_grad():
        ids = torch.tensor([tokens + sample.token_ids[:-1]])
        expected = model(ids, logits_to_keep=8, use_cache=False).logits[0].log_softmax(-1)
    assert sample.token_ids == expected.argmax(-1).tolist()
    for entries, row in zip(sample.logprobs, expected, strict=True):
        assert all(abs(e.logprob - row[token]) < TOLERANCE for token, e in entries.items())
