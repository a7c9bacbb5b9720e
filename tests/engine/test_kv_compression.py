"""Eviction against transformers under float64 masks, and against kvpress's own choices."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxinfer import BeamSearchParams
from tests.support import kv_methods, models
from tests.support.families import FAMILIES
from tests.support.kv_methods import assert_matches
from tests.support.models import greedy, random_prompt
from tests.support.tiers import ci_runs

SNAPKV = {"method": "snapkv", "budget": 12, "window": 4, "kernel": 3}
METHODS = {
    "snapkv, with sinks": SNAPKV | {"budget": 13, "sinks": 2, "every": 5},
    "pyramidkv": SNAPKV | {"method": "pyramidkv", "beta": 2.5, "every": 7},
    "streaming_llm": {"method": "streaming_llm", "budget": 10, "sinks": 3, "every": 1},
    "one's own": {"method": kv_methods.own_scores, "budget": 9, "window": 0},
}
KVPRESS = json.loads((Path(__file__).parents[1] / "data/kvpress_choices.json").read_text())


@pytest.fixture(scope="module")
def snapkv(make_llm):
    llm = make_llm(kv_compression=SNAPKV)
    yield llm
    assert llm.stats().pages_in_use == 0


@pytest.mark.parametrize("name", ci_runs(["pyramidkv", "streaming_llm", "one's own"], METHODS))
def test_a_batch_gets_attention_under_each_sequences_own_mask(
    name, make_llm, tiny_model, monkeypatch
):
    llm = make_llm(kv_compression=METHODS[name], kv_cache_memory_bytes=22 * 2048)
    kv_methods.preempt_now_and_then(llm, monkeypatch)
    prompts = [random_prompt(length) for length in (45, 5, 13, 30, 12, 17)]
    params = [greedy(24, n=1 + number % 2, temperature=number % 2) for number in range(6)]
    for result in llm.generate(prompts, params):
        assert_matches(tiny_model, llm, result, is_greedy=False)
    with pytest.raises(AssertionError):
        models.assert_matches(tiny_model, result, is_greedy=False)
    stats = llm.stats()
    assert stats.preemptions and not stats.pages_in_use


def test_a_budget_that_covers_the_prompt_gives_dense_attention(snapkv, tiny_llm):
    (found,), (dense,) = (llm.generate(random_prompt(12), greedy(20)) for llm in (snapkv, tiny_llm))
    assert found.outputs[0].logprobs == dense.outputs[0].logprobs
    assert (found.kv_tokens_kept, found.kv_share_read) == (12, 1)
    assert found.kv_bytes_kept == dense.kv_bytes_kept == 12 * 2 * 2 * 2 * 16 * 4


def test_only_pages_from_before_the_cut_serve_as_a_prefix(snapkv, tiny_model):
    prompt = random_prompt(41)["prompt_token_ids"]
    (first,) = snapkv.generate(prompt, greedy(20))
    assert (first.kv_tokens_kept, first.kv_share_read) == (12, 12 / 41)
    again, longer = snapkv.generate([prompt, prompt + first.outputs[0].token_ids], greedy())
    assert again.num_cached_tokens == 36  # The window's queries must be computed.
    assert longer.num_cached_tokens == 40
    assert_matches(tiny_model, snapkv, again)
    assert_matches(tiny_model, snapkv, longer)


def test_an_output_may_fill_the_pages_that_its_prompt_gave_up(make_llm, tiny_model):
    llm = make_llm(kv_compression=SNAPKV, kv_cache_memory_bytes=16 * 2048)
    (result,) = llm.generate(random_prompt(45), greedy(80))
    assert len(result.outputs[0].token_ids) == 64 - 12 + 1
    assert_matches(tiny_model, llm, result)


def test_a_context_can_be_cut_before_its_question(snapkv, tiny_model):
    params = greedy(context_tokens=30, prompt_logprobs=1, n=2)
    (result,) = snapkv.generate(random_prompt(51), params)
    assert_matches(tiny_model, snapkv, result, context_tokens=30)
    assert result.kv_tokens_kept == 12 + 21
    with pytest.raises(ValueError, match="the prompt has only 29 tokens"):
        snapkv.generate(random_prompt(29), params)


def test_beams_share_a_cache_that_was_cut(snapkv, tiny_model):
    prompt = random_prompt(30)
    (found,) = snapkv.beam_search(prompt, BeamSearchParams(3, 6, ignore_eos=True))
    (result,) = snapkv.generate(prompt, greedy(1))
    reference = kv_methods.under_methods(tiny_model, snapkv, result)
    for beam in found.sequences:
        logprobs = models.reference_logprobs(reference, beam.tokens[:-1])
        expected = logprobs[np.arange(29, 35), beam.tokens[30:]].sum()
        assert beam.cum_logprob == pytest.approx(expected, abs=1e-3)


def test_every_keeps_a_long_output_within_its_budget(make_llm):
    llm = make_llm(kv_compression=SNAPKV | {"every": 4}, kv_cache_memory_bytes=24 * 2048)
    llm.warmup()
    compilations = llm.stats().compilations
    held = [llm.stats().pages_in_use for _ in llm.stream(random_prompt(70), greedy(55))]
    assert len(held) == 55  # The pool has room for only 96 tokens.
    assert max(held[1:]) <= (12 + 4) // 4 + 1
    assert llm.stats().compilations == compilations
    with pytest.raises(ValueError, match="beam search is not implemented"):
        llm.beam_search(random_prompt(5), BeamSearchParams(2, 2))


def test_windows_stay_and_repeated_kv_heads_choose_as_one(make_llm, tmp_path):
    model = models.random_model(**FAMILIES["gemma 2"])
    settings = {"kv_compression": SNAPKV | {"every": 6}, "sparse_decode": {"budget": 12}}
    llm = make_llm(models.save(model, tmp_path), tensor_parallel_size=4, **settings)
    for result in llm.generate([random_prompt(40), random_prompt(9)], greedy(20)):
        assert_matches(model, llm, result)


@pytest.mark.slow
def test_a_deterministic_engine_evicts_the_same_in_any_batch_and_after_preemption(
    make_llm, monkeypatch
):
    settings = {"kv_compression": SNAPKV | {"every": 6}, "kv_cache_dtype": "fp8"}
    llm = make_llm(deterministic=True, **settings)
    kv_methods.preempt_now_and_then(llm, monkeypatch)
    prompts = [random_prompt(length) for length in (40, 11, 25, 33, 20)]
    together = llm.generate(prompts, greedy(30))
    assert llm.stats().preemptions
    for prompt, result in zip(prompts, together, strict=True):
        llm.reset_prefix_cache()
        assert llm.generate(prompt, greedy(30))[0].outputs[0].logprobs == result.outputs[0].logprobs


@pytest.mark.parametrize("method", ci_runs(["pyramidkv"], ["snapkv", "pyramidkv", "streaming_llm"]))
def test_the_choices_are_those_of_kvpress(method, make_llm, tmp_path, monkeypatch):
    model = kv_methods.portable_model()
    cases = [case for case in KVPRESS["cases"] if case["settings"]["method"] == method]
    llm = make_llm(models.save(model, tmp_path), kv_compression=cases[0]["settings"])
    runner = llm._engine.runners[0]
    cuts = []
    monkeypatch.setattr(runner._updates, "add_cuts", cuts.extend)
    for case in cases:
        cuts.clear()
        llm.generate(case["prompt"], greedy(1))
        with torch.no_grad():
            dense = model(torch.tensor([case["prompt"]]), use_cache=True).past_key_values.layers
        for layer, expected in enumerate(case["kept"]):
            cut = cuts[min(layer, len(cuts) - 1)]
            pages = np.asarray(runner.state.caches[layer].pages)[cut.pages, :, 0]
            keys = np.concatenate(pages, axis=1)[:, : cut.num_kept]
            distances = np.abs(keys[:, :, None] - dense[layer].keys[0, :, None].numpy()).max(axis=3)
            assert distances.min(axis=2).max() < 1e-3
            assert distances.argmin(axis=2).tolist() == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "snapvk", "budget": 64}, "did you mean 'snapkv'"),
        ({"method": "quest", "budget": 64}, "a method of sparse_decode"),
        ({"method": "snapkv"}, "budget: a value is required"),
        ({"budget": 16}, "cannot hold the window and the sinks"),
        ({"budget": 64, "kernel": 4}, "kernel should be odd"),
        ({"budget": 64, "every": 8}, "must be at least the window of 32"),
        ({"method": "streaming_llm", "budget": 64, "kernel": 5}, "does not apply to streaming_llm"),
        ({"method": lambda head: head.keys, "budget": 64}, r"returned the shape \[64, 16\]"),
        ({"method": lambda head: jnp.sum(head.key), "budget": 64}, "AttributeError"),
        ({"method": lambda head: np.abs(head.keys), "budget": 64}, "use jax.numpy"),
        ({"budget": 0.25}, "counts tokens"),
        ({"method": "absent:scores", "budget": 64}, "cannot import 'absent:scores'"),
    ],
)
def test_bad_settings_are_refused(settings, message, make_llm):
    with pytest.raises(ValueError, match=message):
        make_llm(kv_compression=settings)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("qwen3.5-9b", {"kv_compression": SNAPKV}, "with recurrent layers"),
        ("deepseek-v3", {"kv_compression": SNAPKV}, "with a latent cache"),
        ("deepseek-v3", {"kv_cache_dtype": "fp8"}, "with a latent cache"),
        ("gpt-oss-20b", {"sparse_decode": {"budget": 64}}, "with attention sinks"),
        (
            "llama-3.1-8b",
            {"kv_compression": SNAPKV, "speculative_config": {"method": "ngram"}},
            "not implemented with speculative_config",
        ),
    ],
)
def test_a_pairing_that_cannot_work_is_refused_at_start_up(model, settings, message, make_llm):
    with pytest.raises(ValueError, match=message):
        make_llm(model, load_format="dummy", **settings)
