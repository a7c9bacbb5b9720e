"""Each family with the features that read its weights or its layers in a way of their own."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.sources import tensors_by_name
from jaxinfer.config import EngineConfig
from jaxinfer.nnx import Decoder
from jaxinfer.runner.devices import make_meshes
from tests.support import models
from tests.support.families import FAMILIES
from tests.support.models import assert_matches, greedy, random_prompt
from tests.support.tiers import ci_runs

TOLERANCE = 3e-3


def ci_families(*chosen):
    return pytest.mark.parametrize("family", ci_runs(chosen, FAMILIES))


@pytest.fixture
def model(family):
    return models.random_model(**FAMILIES[family])


@pytest.fixture
def folder(model, tmp_path):
    return models.save(model, tmp_path / "model")


def load(folder, devices=1, **settings):
    (mesh,) = make_meshes(jax.devices(), devices, 1)
    return Checkpoint(EngineConfig(model=folder, **settings)).load(mesh)[1]


@ci_families("qwen 3.5", "gpt-oss")
@pytest.mark.slow
def test_the_nnx_module_has_transformers_logits_and_gradients(model, folder):
    tokens = np.array([random_prompt(20, seed)["prompt_token_ids"] for seed in range(2)])
    expected = model(torch.tensor(tokens), use_cache=False).logits
    expected.square().mean().backward()

    def loss(decoder):
        logits = decoder(tokens)
        return (logits**2).mean(), logits

    gradients, logits = nnx.jit(nnx.grad(loss, has_aux=True))(Decoder(folder))
    np.testing.assert_allclose(logits, expected.detach(), atol=TOLERANCE)
    # The embedding's gradient has passed through every layer.
    wanted = model.get_input_embeddings().weight.grad.numpy()
    found = gradients["weights"]["embedding"][...]
    np.testing.assert_allclose(found, wanted, atol=TOLERANCE * abs(wanted).max())


@ci_families("gpt-2", "qwen 3.5 moe", "deepseek v3")
def test_a_converted_checkpoint_has_the_same_weights(jaxinfer, folder, tmp_path):
    assert jaxinfer("convert", folder, "out", "--dtype", "bfloat16")[0] == 0
    found = load(tmp_path / "out", dtype="bfloat16")
    jax.tree.map(np.testing.assert_array_equal, found, load(folder, dtype="bfloat16"))
    spec = Checkpoint(EngineConfig(model=tmp_path / "out")).spec
    dtypes = [tensor.dtype or "bfloat16" for tensor in tensors_by_name(spec).values()]
    assert [array.dtype for array in jax.tree.leaves(found)] == dtypes


@ci_families("gpt-2", "gpt-oss", "qwen 3.5 moe", "gemma 4 with experts")
@pytest.mark.slow
def test_weights_that_are_rounded_on_loading_match_transformers(make_llm, model, tmp_path):
    """They are on the grid of int8 already, so rounding must find them and change nothing."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim > 1 and min(parameter.shape[-2:]) > 1:
            signs = 2 * torch.randint(2, parameter.shape, generator=generator) - 1
            parameter.data = 0.15 * signs.float()
    folder = models.save(model, tmp_path, save_original_format=False)
    llm = make_llm(folder, quantization="int8", tensor_parallel_size=2, max_num_seqs=1)
    assert any(array.dtype == "uint16" for array in jax.tree.leaves(llm._engine.runners[0].weights))
    (result,) = llm.generate(random_prompt(12), greedy(1, prompt_logprobs=3))
    assert_matches(model, result, TOLERANCE)


@ci_families("qwen 3.5")
@pytest.mark.slow
def test_dummy_weights_give_the_same_logprobs_on_any_mesh(make_llm, folder):
    (folder / "model.safetensors").unlink()
    alone, split = (
        make_llm(folder, load_format="dummy", quantization="int8", tensor_parallel_size=size)
        .generate(random_prompt(12), greedy(1, prompt_logprobs=0))[0]
        .prompt_logprobs[1:]
        for size in (1, 4)
    )
    found, expected = ([x.logprob for row in rows for x in row.values()] for rows in (split, alone))
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(found, expected, atol=1e-3)


@ci_families("qwen 3.5")
@pytest.mark.slow
@pytest.mark.optimized
def test_a_deterministic_engine_gives_the_same_bits_in_any_batch(make_llm, model, folder, caplog):
    llm = make_llm(folder, deterministic=True, max_num_seqs=2)
    assert "each step takes one token" not in caplog.text
    prompt, params = random_prompt(45), greedy(6, prompt_logprobs=1)
    (alone,) = llm.generate(prompt, params)
    assert_matches(model, alone, TOLERANCE)
    _, beside = llm.generate([random_prompt(7), prompt], params)
    assert (beside.prompt_logprobs, beside.outputs) == (alone.prompt_logprobs, alone.outputs)
    (cached,) = llm.generate(prompt, greedy(6))
    assert (cached.num_cached_tokens, cached.outputs) == (44, alone.outputs)
    # Tokens that were decoded are now a prompt.
    longer = alone.prompt_token_ids + alone.outputs[0].token_ids[:-1]
    (again,) = llm.generate({"prompt_token_ids": longer, "cache_salt": "new"}, greedy(1))
    assert again.outputs[0].logprobs == alone.outputs[0].logprobs[-1:]


@pytest.mark.parametrize("reference", ci_runs(["transformers"], ["transformers", "plain"]))
@ci_families("gemma 4 with shared kv")
@pytest.mark.slow
def test_verify_passes(jaxinfer, folder, reference):
    small = ["--max-num-seqs=2", "--max-num-batched-tokens=16", "--block-size=4", "--max-tokens=4"]
    status, out, error = jaxinfer(
        "verify", folder, *small, "--max-length=44", "--reference", reference
    )
    assert status == 0, out + error


@ci_families("gpt-2")
def test_update_weights_takes_transformers_names(make_llm, family, folder):
    other = models.random_model(**FAMILIES[family], seed=1)
    llm = make_llm(folder, max_num_seqs=2)
    llm.update_weights({name: value.numpy() for name, value in other.state_dict().items()})
    assert_matches(
        other, llm.generate(random_prompt(12), greedy(1, prompt_logprobs=1))[0], TOLERANCE
    )


SPARSE = {"sparse_attention": {"pattern": "a_shape", "segment": 128}, "max_num_batched_tokens": 128}
MTP = {"speculative_config": {"method": "mtp"}}


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen 3.5", SPARSE, "sparse_attention is not supported for a model with recurrent layers"),
        (
            "deepseek v3",
            SPARSE,
            "sparse_attention is not supported for a model with a latent cache",
        ),
        ("gemma 4 with shared kv", SPARSE, "layers that share keys and values"),
        ("gemma 4 with experts", SPARSE, "the same heads in every layer"),
        ("qwen 3.5", {"kv_cache_memory_bytes": 9000}, "beside 2 recurrent states of 7488 each"),
        ("qwen 3.5", MTP, "has no MTP head"),
        (
            "qwen 3.5",
            {"hf_overrides": {"output_gate_type": "sigmoid"}},
            "output_gate_type 'sigmoid'",
        ),
        ("qwen 3.5", {"hf_overrides": {"num_hidden_layers": 2}}, "no attention layer"),
        ("olmo 2", MTP, "'mtp' is not supported for Olmo2ForCausalLM"),
        ("deepseek v2", {"hf_overrides": {"norm_topk_prob": True}}, "norm_topk_prob True"),
        ("deepseek v3", {"hf_overrides": {"scoring_func": "softmax"}}, "scoring_func 'softmax'"),
        ("deepseek v3", {"hf_overrides": {"n_group": 5}}, "n_group must divide"),
        ("gpt-2", {"max_model_len": 129}, "exceeds the 128 positions"),
        ("gpt-2", {"hf_overrides": {"rope_theta": 5}}, "no RoPE"),
    ],
)
def test_what_cannot_work_is_refused_by_name(make_llm, folder, settings, message):
    with pytest.raises(ValueError, match=message):
        make_llm(folder, **settings)


@pytest.mark.parametrize("family", ["qwen 3.5"])
def test_a_hybrid_draft_model_is_refused(make_llm, folder):
    with pytest.raises(ValueError, match="recurrent layers, which a draft model cannot have"):
        make_llm(speculative_config={"model": folder})


@pytest.mark.parametrize(
    ("family", "message"), [("gpt-2", "transposed"), ("gpt-oss", "all experts")]
)
def test_convert_rounds_nothing_that_transformers_would_not_find(
    jaxinfer, folder, tmp_path, message
):
    status, _, error = jaxinfer("convert", folder, "out", "--quantize", "int8")
    assert status != 0
    assert message in error
    assert not (tmp_path / "out").exists()
