"""Every family against transformers, past its window and its original length."""

import json

import pytest
import transformers

from tests.support import models
from tests.support.families import FAMILIES
from tests.support.gpus import needs_kernels
from tests.support.models import assert_matches, edit_json, greedy, random_prompt

TOLERANCE = 3e-3
ALIKE = ("llama 2", "yi", "phi 4 mini", "mixtral")  # to another of them


def check(llm, model):
    results = llm.generate([random_prompt(85), random_prompt(3)], greedy(15, prompt_logprobs=1))
    results += llm.generate(random_prompt(85), greedy(3))
    assert results[-1].num_cached_tokens == 84
    for result in results:
        assert_matches(model, result, TOLERANCE)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.slow] * (name in ALIKE)) for name in FAMILIES]
)
def test_family_matches_transformers(make_llm, tmp_path, family):
    model = models.random_model(**FAMILIES[family])
    check(make_llm(models.save(model, tmp_path), max_num_seqs=2), model)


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
@pytest.mark.parametrize("family", ["gemma 2", "phi 3"])
@pytest.mark.slow
def test_kernels_take_the_wide_heads_windows_and_caps(make_llm, tmp_path, family):
    changes = {"head_dim": 256 if family == "gemma 2" else 96, "initializer_range": 0.05}
    model = models.random_model(**FAMILIES[family] | changes | {"num_attention_heads": 2})
    settings = {"dtype": "float16", "block_size": 16, "max_num_batched_tokens": 64}
    llm = make_llm(models.save(model, tmp_path), attention_backend="pallas", **settings)
    (result,) = llm.generate(random_prompt(100), greedy(3, prompt_logprobs=1))
    assert_matches(model, result, tolerance=0.01, is_greedy=False)
