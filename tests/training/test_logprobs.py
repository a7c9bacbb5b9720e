"""`Decoder.logprobs` and its gradients against torch, and its memory by the compiled program."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.pytrees import read_pytree
from jaxinfer.checkpoint.sources import dotted_path, tensors_by_name
from jaxinfer.config import EngineConfig
from jaxinfer.nnx import Decoder
from jaxinfer.runner.devices import make_meshes
from tests.support import models
from tests.support.families import FAMILIES
from tests.support.tiers import ci_runs

TOKENS = np.random.default_rng(0).integers(0, 300, (2, 37))


def torch_gradients(model, folder):
    """They are laid out as our weights by the loader, which has tests of its own."""
    checkpoint = Checkpoint(EngineConfig(model=folder, dtype="float32"))
    meshes = make_meshes(jax.devices(), 1, 1)
    by_name = {name: x.grad.numpy() for name, x in model.named_parameters() if x.grad is not None}
    return read_pytree(by_name, checkpoint.spec, checkpoint.family, meshes)


@pytest.mark.parametrize("family", ci_runs(["gemma 2", "gpt-oss"], FAMILIES))
@pytest.mark.slow
def test_logprobs_and_gradients_are_torchs(tmp_path, monkeypatch, family):
    # Neither size divides the tokens, and a window then spans two blocks.
    monkeypatch.setattr("jaxinfer.model.dense.QUERY_BLOCK", 8)
    monkeypatch.setattr("jaxinfer.training.logprobs.HEAD_BLOCK", 16)
    model = models.random_model(**FAMILIES[family])
    policy = Decoder(models.save(model, tmp_path))
    factors = np.random.default_rng(1).normal(size=(2, 36)).astype(np.float32)
    tokens = torch.tensor(TOKENS)
    logits = model(tokens, use_cache=False).logits[:, :-1]
    expected = torch.log_softmax(logits / 0.7, -1).gather(2, tokens[:, 1:, None])[..., 0]
    (expected * torch.tensor(factors)).sum().backward()

    def loss(policy, temperature):
        logprobs = policy.logprobs(TOKENS, temperature)
        return (logprobs * factors).sum(), logprobs

    gradients, logprobs = nnx.jit(nnx.grad(loss, has_aux=True))(policy, 0.7)
    np.testing.assert_allclose(logprobs, expected.detach(), atol=1e-3)
    found = {
        dotted_path(path).removesuffix(".value"): array
        for path, array in jax.tree.leaves_with_path(gradients["weights"])
    }
    sources = torch_gradients(model, tmp_path)
    assert len(sources.by_name) > 0.9 * len(found)  # The rest are buffers in torch.
    tensors = tensors_by_name(sources.spec)
    for name, source in sources.by_name.items():
        wanted = source.read().transpose([source.axes.index(axis) for axis in tensors[name].axes])
        tolerance = 2e-3 * np.abs(wanted).max() + 1e-5
        np.testing.assert_allclose(found[name], wanted, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    "family",
    ci_runs(
        ["llama 3"], ["llama 3", "gpt-oss", "deepseek v3", "qwen 3.5", "gemma 4 with shared kv"]
    ),
)
def test_no_array_grows_with_length_times_length_or_vocabulary(tmp_path, family):
    length = 16384
    sizes = {"vocab_size": 16000, "max_position_embeddings": length}
    if "vocab_size_per_layer_input" in FAMILIES[family]:
        sizes["vocab_size_per_layer_input"] = 16000
    models.random_model(**FAMILIES[family] | sizes).save_pretrained(tmp_path)
    policy = nnx.eval_shape(lambda: Decoder(tmp_path))
    gradient = jax.jit(jax.grad(lambda policy, tokens: policy.logprobs(tokens).sum()))
    compiled = gradient.lower(policy, jax.ShapeDtypeStruct((length,), jnp.int32)).compile()

    shapes = set(re.findall(r"\w\[([\d,]+)\]", compiled.as_text()))
    largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    assert length * 48 <= largest < length * length / 16
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * length * 16000


def test_bad_input_is_refused_and_unknown_ids_give_nan(tiny_folder):
    policy = Decoder(tiny_folder)
    logprobs = nnx.jit(Decoder.logprobs)(policy, np.array([5, 6, 7, -100, 320]))
    assert np.isnan(logprobs).tolist() == [False, False, True, True]
    bad = {
        "needs 2 or more": ([5], 1.0),
        "max_model_len is 128": ([5] * 129, 1.0),
        "integer ids": ([5.0, 6.0], 1.0),
        "above 0, not 0": ([5, 6], 0),
        "one number": ([5, 6], np.ones(2)),
    }
    for message, arguments in bad.items():
        with pytest.raises(ValueError, match=message):
            policy.logprobs(*arguments)
