"""Mixtures of experts against transformers, on XLA and through the interpreted kernel."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.sources import DenseSource, WeightSources
from jaxinfer.config import EngineConfig
from jaxinfer.model.mlps.experts import MixtureOfExperts
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.sharding import MODEL_AXIS
from jaxinfer.model.spec import ModelSpec, TokenInputs
from tests.support import models
from tests.support.gpus import needs_kernels
from tests.support.models import assert_matches, greedy, random_prompt

NUM_EXPERTS = 6  # Four devices do not divide them, and the last device gets none.
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
FAMILIES = {
    "mixtral": {"num_local_experts": NUM_EXPERTS, "intermediate_size": 192},
    "qwen3_moe": {
        "num_experts": NUM_EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 192,
        "norm_topk_prob": False,
    },
}
LAYOUTS = {
    "one device": {},
    "expert parallel": {"tensor_parallel_size": 4, "enable_expert_parallel": True},
    "padded slices": {"tensor_parallel_size": 2},
}
FAVORITE = 4
SECOND_CHOICES = [0, 2, 5]  # So experts 1 and 3 get no token.


def skewed_model(model_type):
    """Every token picks one expert, and one of three by its id, by margins that no rounding flips.

    The linear weights lie on a grid that rounding to int4 leaves as it is.
    """
    model = models.random_model(model_type, **SIZES, **FAMILIES[model_type])
    (layer,) = model.model.layers
    with torch.no_grad():
        for name, weight in layer.named_parameters():
            if "proj" in name:
                weight.copy_(torch.randint(-7, 8, weight.shape) / 32)
                weight[..., ::16] = 7 / 32
        embedding = model.model.embed_tokens.weight.normal_()
        embedding[:, :4] = 0
        embedding[:, 0] = 4
        embedding[range(models.VOCAB), 1 + torch.arange(models.VOCAB) % 3] = 4
        layer.self_attn.o_proj.weight[:4] = 0
        layer.post_attention_layernorm.weight[:4] = 1
        router = layer.mlp.gate.weight.zero_()
        router[FAVORITE, 0] = 1
        router[SECOND_CHOICES, [1, 2, 3]] = 0.75
    return model


def check(make_llm, folder, model_type, tolerance, **settings):
    model = skewed_model(model_type)
    prompt = random_prompt(16)
    routed = model(torch.tensor([prompt["prompt_token_ids"]]), output_router_logits=True)
    counts = np.bincount(routed.router_logits[0].topk(2).indices.ravel())
    assert counts[FAVORITE] == 16
    assert np.flatnonzero(counts == 0).tolist() == [1, 3]

    llm = make_llm(models.save(model, folder), max_num_seqs=1, **settings)
    (result,) = llm.generate(prompt, greedy(2, prompt_logprobs=3))
    assert_matches(model, result, tolerance, is_greedy=False)
    return llm


def some_in_ci(in_ci):
    return [
        pytest.param(*case, marks=pytest.mark.slow if case in in_ci else pytest.mark.exhaustive)
        for family in FAMILIES
        for quantization in (None, "int4")
        for layout in LAYOUTS
        for case in [(family, quantization, layout)]
    ]


@needs_kernels
@pytest.mark.parametrize(
    ("family", "quantization", "layout"),
    some_in_ci([("mixtral", None, "expert parallel"), ("qwen3_moe", "int4", "one device")]),
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("bfloat16", 0.08), pytest.param("float16", 0.01, marks=pytest.mark.exhaustive)],
)
def test_through_the_kernel(
    make_llm, tmp_path, monkeypatch, family, quantization, layout, dtype, tolerance
):
    monkeypatch.delattr("pallas_kernels.matmuls.xla.grouped_matmul")
    # The attention kernels do not take these small heads.
    monkeypatch.setattr("jaxinfer.engine.backends.choose_backend", lambda *_: "xla")
    settings = {"attention_backend": "pallas", "dtype": dtype, "quantization": quantization}
    check(make_llm, tmp_path, family, tolerance, **settings, **LAYOUTS[layout])


@pytest.mark.parametrize(
    ("family", "quantization", "layout"),
    some_in_ci([("qwen3_moe", "int4", "expert parallel"), ("mixtral", "int4", "padded slices")]),
)
def test_on_xla(make_llm, tmp_path, family, quantization, layout):
    llm = check(make_llm, tmp_path, family, 1e-3, quantization=quantization, **LAYOUTS[layout])
    down = llm._engine.runners[0].weights.layers[0].feed_forward.down
    held = {len(array.addressable_shards[0].data) for array in jax.tree.leaves(down)}
    assert held == {2 if layout == "expert parallel" else NUM_EXPERTS}


@pytest.mark.parametrize(
    ("devices", "expert_parallel", "dtype", "backend"),
    [
        (2, False, "float32", "xla"),
        (4, True, "float16", "xla"),
        pytest.param(1, False, "float16", "interpret", marks=needs_kernels),
    ],
)
def test_a_layer_with_biases_and_padding_against_numpy(devices, expert_parallel, dtype, backend):
    mlp = MixtureOfExperts(GatedMLP(128, bias=True), 5, top_k=2, renormalize=True)
    spec = ModelSpec(8, 64, (), 8, dtype, 1e-6, expert_parallel=expert_parallel)
    spec = dataclasses.replace(spec, matmul_backend=backend)
    mesh = Mesh(jax.devices()[:devices], (MODEL_AXIS,))
    rng = np.random.default_rng(0)
    tensors = mlp.describe_weights(spec, outputs_first=False)
    plain = jax.tree.map(lambda tensor: rng.integers(-8, 9, tensor.shape) / 32, tensors)
    x = np.float32(rng.integers(-8, 9, (7, 64)) / 4)
    x[6] = np.nan  # Padding may hold anything.

    def place(tensor, array):
        source = DenseSource(tensor.axes, lambda: np.float32(array))
        return WeightSources(spec, {"": source}).place("", tensor, mesh)

    inputs = TokenInputs(np.zeros(7), np.zeros(7), is_real=np.arange(7) < 6)
    found = jax.jit(partial(mlp.forward, spec, mesh))(
        jax.tree.map(place, tensors, plain), x, inputs
    )

    expected = np.zeros((7, 64))
    for token, row in enumerate(x[:6]):
        scores = np.exp(row @ plain.router.weight)
        chosen = np.argsort(-scores, kind="stable")[:2]
        for expert in chosen:
            gate, up = (
                np.tensordot(row, plain.gate_up.weight[expert], 1) + plain.gate_up.bias[expert]
            )
            y = (gate / (1 + np.exp(-gate)) * up) @ plain.down.weight[expert]
            expected[token] += scores[expert] / scores[chosen].sum() * (y + plain.down.bias[expert])
    np.testing.assert_allclose(found, expected, atol=1e-4 if dtype == "float32" else 5e-3)


def test_dummy_experts_are_the_same_with_expert_parallelism(tmp_path):
    models.save(models.random_model("mixtral", **SIZES, **FAMILIES["mixtral"]), tmp_path)
    mesh = Mesh(jax.devices()[:2], (MODEL_AXIS,))

    def down(**settings):
        _, weights = Checkpoint(EngineConfig(model=tmp_path, load_format="dummy", **settings)).load(
            mesh
        )
        return np.asarray(weights.layers[0].feed_forward.down.weight)

    np.testing.assert_array_equal(down()[:, :192], down(enable_expert_parallel=True))
