"""The FP8 cache against transformers, with keys and values that torch rounds."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

from pallas_kernels import pack_fp8
from tests.support import kv_methods, models
from tests.support.models import greedy, random_prompt

SCALES = {0: (0.004, 0.03), 1: (0.02, 0.002)}  # The smaller ones make some entries clip.
PROMPTS = [random_prompt(length) for length in (3, 7, 12, 18, 25)]


def largest_error(model, result):
    (sample,) = result.outputs
    rows = models.reference_logprobs(model, result.prompt_token_ids + sample.token_ids[:-1])
    return max(
        abs(entry.logprob - row[token])
        for entries, row in zip(sample.logprobs, rows[-len(sample.logprobs) :], strict=True)
        for token, entry in entries.items()
    )


def check(model, llm, scales=None):
    """Now and then, a float32's last bit decides which way an entry is rounded."""
    results = llm.generate(PROMPTS, greedy(6))
    errors = [
        largest_error(kv_methods.under_methods(model, llm, result, scales=scales), result)
        for result in results
    ]
    assert np.median(errors) < 1e-3
    assert max(errors) < 0.1
    assert min(largest_error(model, result) for result in results) > 0.01
    return results


def with_scales(folder, scales):
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load_file(path)
    for layer, pair in scales.items():
        for kind, scale in zip("kv", pair, strict=True):
            tensors[f"model.layers.{layer}.self_attn.{kind}_scale"] = torch.tensor(scale)
    safetensors.torch.save_file(tensors, path)
    settings = {"quant_method": "fp8", "kv_cache_scheme": "static"}
    models.edit_json(folder / "config.json", quantization_config=settings)
    return folder


def test_entries_are_rounded_as_torch_rounds_them_and_clipped():
    every_bfloat16 = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype("f")
    keys = every_bfloat16[~np.isnan(every_bfloat16)]
    values = np.random.default_rng(0).standard_normal(len(keys), "f")
    codes = np.asarray(pack_fp8(keys, values)).view(ml_dtypes.float8_e4m3fn).reshape(-1, 2)
    np.testing.assert_array_equal(np.float64(codes.T), kv_methods.round_to_fp8([keys, values]))


def test_logprobs_are_those_of_a_rounded_cache_that_takes_fewer_bytes(make_llm, tiny_model):
    llm = make_llm(kv_cache_dtype="fp8_e4m3", kv_cache_memory_bytes=1 << 16)
    results = check(tiny_model, llm)
    bytes_per_token = 2 * 2 * 2 * 16  # layers, heads, keys and values, and columns
    assert results[0].kv_bytes_kept == 3 * bytes_per_token
    assert llm.stats().pages_total == (1 << 16) // (4 * bytes_per_token)


def test_a_checkpoints_own_scales_are_used(make_llm, tiny_model, copied_folder):
    llm = make_llm(with_scales(copied_folder, SCALES), kv_cache_dtype="fp8")
    check(tiny_model, llm, SCALES)
    assert "kv_cache" not in llm.stats().left_unquantized


@pytest.mark.parametrize(("scale", "message"), [(0.0, "cannot scale"), ([1.0, 2.0], "has 2")])
def test_scales_that_cannot_be_used_are_refused(scale, message, make_llm, copied_folder):
    with pytest.raises(ValueError, match=message):
        make_llm(with_scales(copied_folder, {0: (scale, 1.0)}), kv_cache_dtype="fp8")


def test_clipping_does_not_hide_an_infinite_value(make_llm, tmp_path):
    model = models.random_model()
    model.model.layers[1].self_attn.v_proj.weight.data[0, 0] = np.inf
    llm = make_llm(models.save(model, tmp_path), kv_cache_dtype="fp8")
    (result,) = llm.generate(random_prompt(5), greedy())
    assert "non-finite" in result.outputs[0].error


def test_scales_for_another_format_are_not_used(make_llm, copied_folder):
    settings = {"quant_method": "fp8", "kv_cache_scheme": {"type": "int", "num_bits": 8}}
    folder = with_scales(copied_folder, SCALES)
    models.edit_json(folder / "config.json", quantization_config=settings)
    llm = make_llm(folder, kv_cache_dtype="fp8")
    assert {cache.options.fp8 for cache in llm._engine.layout.spec.caches} == {(1, 1)}
    assert "kv_cache" in llm.stats().left_unquantized
