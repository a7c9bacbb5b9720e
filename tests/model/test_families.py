"""Every family against transformers, past its window and its original length."""

import json
from dataclasses import replace
from itertools import islice

import pytest
import transformers

from jaxinfer.outputs import finished_samples
from tests.support import models
from tests.support.families import FAMILIES
from tests.support.gpus import needs_kernels
from tests.support.models import assert_matches, edit_json, greedy, random_prompt
from tests.support.tiers import ci_runs

TOLERANCE = 3e-3
# CI runs each family in one of the two tests. Those on four devices have a sharding of their own.
ON_FOUR_DEVICES = [
    "olmo 2",
    "pythia",
    "qwen 3 next",
    "gpt-oss",
    "gemma 4 with shared kv",
    "deepseek v3",
]
ON_ONE_DEVICE = [name for name in FAMILIES if name not in ON_FOUR_DEVICES]


def check(llm, model):
    results = llm.generate([random_prompt(85), random_prompt(3)], greedy(15, prompt_logprobs=1))
    results += llm.generate(random_prompt(85), greedy(3))
    assert results[-1].num_cached_tokens == 84
    for result in results:
        assert_matches(model, result, TOLERANCE)


@pytest.mark.parametrize("family", ci_runs(ON_ONE_DEVICE, FAMILIES))
def test_family_matches_transformers(make_llm, tmp_path, family):
    model = models.random_model(**FAMILIES[family])
    check(make_llm(models.save(model, tmp_path), max_num_seqs=2), model)


@pytest.mark.slow
@pytest.mark.parametrize("family", ci_runs(ON_FOUR_DEVICES, FAMILIES))
def test_family_matches_on_four_devices_when_cached_forked_and_preempted(
    make_llm, tmp_path, family
):
    model = models.random_model(**FAMILIES[family])
    llm = make_llm(models.save(model, tmp_path), max_num_seqs=2, tensor_parallel_size=4)
    results = llm.generate(random_prompt(85), greedy(3, prompt_logprobs=1))
    results += llm.generate(random_prompt(85), greedy(3, n=2))
    assert results[-1].num_cached_tokens == 84

    scheduler = llm._engine.replicas[0].scheduler
    stream = llm.stream([random_prompt(40), random_prompt(3)], greedy(15))
    deltas = list(islice(stream, 10))
    scheduler.admission.preempt(scheduler.running[0])
    for request, sample in finished_samples([*deltas, *stream]):
        results.append(replace(request, outputs=[sample]))
    assert (len(results), llm.stats().preemptions, llm.stats().pages_in_use) == (4, 1, 0)
    for result in results:
        assert_matches(model, result, TOLERANCE)


def test_experts_stored_as_one_tensor(make_llm, tmp_path):
    model = models.random_model(**FAMILIES["mixtral"])
    check(make_llm(models.save(model, tmp_path, save_original_format=False), max_num_seqs=2), model)


def test_gemma_3_in_the_spelling_of_transformers_4(make_llm, tmp_path):
    model = models.random_model(**FAMILIES["gemma 3"])
    edit_json(
        models.save(model, tmp_path) / "config.json",
        rope_parameters=...,
        layer_types=...,
        _sliding_window_pattern=...,
        dtype=...,
        torch_dtype="float32",
        sliding_window_pattern=2,
        rope_theta=1e5,
        rope_local_base_freq=100.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    )
    check(make_llm(tmp_path, max_num_seqs=2), model)


def test_gemma_3_beside_a_vision_tower(make_llm, tmp_path):
    text_model = models.random_model(**FAMILIES["gemma 3"])
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text_model.config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    models.save(model, tmp_path)
    assert "text_config" in json.loads((tmp_path / "config.json").read_text())
    check(make_llm(tmp_path, max_num_seqs=2), text_model)


@pytest.mark.parametrize(("flag", "windows"), [(False, [None, None]), (True, [None, 4])])
@pytest.mark.slow
def test_qwen_slides_only_when_told_to(make_llm, tmp_path, flag, windows):
    settings = {"sliding_window": 4, "use_sliding_window": flag, "max_window_layers": 1}
    model = models.random_model("qwen2", **settings)
    edit_json(models.save(model, tmp_path) / "config.json", layer_types=..., **settings)
    llm = make_llm(tmp_path, max_num_seqs=2)
    assert [cache.window for cache in llm._engine.layout.spec.caches] == windows
    check(llm, model)


@needs_kernels
@pytest.mark.parametrize("family", ci_runs(["gemma 2"], ["gemma 2", "phi 3"]))
@pytest.mark.slow
def test_kernels_take_the_wide_heads_windows_and_caps(make_llm, tmp_path, family):
    changes = {"head_dim": 256 if family == "gemma 2" else 96, "initializer_range": 0.05}
    model = models.random_model(**FAMILIES[family] | changes | {"num_attention_heads": 2})
    settings = {"dtype": "float16", "block_size": 16, "max_num_batched_tokens": 64}
    llm = make_llm(models.save(model, tmp_path), attention_backend="pallas", **settings)
    (result,) = llm.generate(random_prompt(100), greedy(3, prompt_logprobs=1))
    assert_matches(model, result, tolerance=0.01, is_greedy=False)


WITH_KERNELS = {
    "qwen 3.5": {"head_dim": 256, "linear_value_head_dim": 64},
    "gpt-oss": {"head_dim": 64},
    "gemma 4 with shared kv": {"head_dim": 256, "global_head_dim": 512},
    "deepseek v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_key_value_heads": 2},
}


@needs_kernels
@pytest.mark.parametrize("family", ci_runs(["qwen 3.5", "deepseek v3"], WITH_KERNELS))
@pytest.mark.slow
def test_kernels_take_states_sinks_and_latents(make_llm, tmp_path, family):
    changes = WITH_KERNELS[family] | {"initializer_range": 0.05, "num_attention_heads": 2}
    if family.startswith("gemma"):  # It does not scale its scores, and float16 would show that.
        changes["final_logit_softcapping"] = 0.5
    model = models.random_model(**FAMILIES[family] | changes)
    settings = {"dtype": "float16", "block_size": 16, "max_num_batched_tokens": 32}
    llm = make_llm(models.save(model, tmp_path), attention_backend="pallas", **settings)
    (result,) = llm.generate(random_prompt(40), greedy(3, prompt_logprobs=1))
    assert_matches(model, result, tolerance=0.01, is_greedy=False)
