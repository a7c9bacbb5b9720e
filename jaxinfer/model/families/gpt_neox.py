"""Pythia and GPT-NeoX: LayerNorm, and an ungated MLP that may run beside attention."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxinfer.model.families import llama
from jaxinfer.model.family import Family, HFConfig, Rearranged, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.mlps.ungated import UngatedMLP
from jaxinfer.model.spec import LayerSpec, ModelSpec


def _head_by_head(outputs: np.ndarray) -> list[np.ndarray]:
    """Each head's query, key and value are stored together."""
    return [outputs.reshape(3, -1, outputs.shape[-1]).swapaxes(0, 1)]


TENSOR_NAMES: TensorNames = {
    "embedding": ["embed_in.weight"],
    "attention_norm": ["input_layernorm.{param}"],
    "attention.qkv": [Rearranged(("attention.query_key_value.{param}",), _head_by_head)],
    "attention.output": ["attention.dense.{param}"],
    "feed_forward_norm": ["post_attention_layernorm.{param}"],
    "feed_forward.up": ["mlp.dense_h_to_4h.{param}"],
    "feed_forward.down": ["mlp.dense_4h_to_h.{param}"],
    "final_norm": ["final_layer_norm.{param}"],
    "head": ["embed_out.weight", "lm_head.weight"],
}


def common_keys(config: HFConfig, index: int) -> dict[str, Any]:
    return {"rms_norm_eps": config.layer_norm_eps, "num_key_value_heads": None, "head_dim": None}


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    ungated = UngatedMLP(mlp.intermediate_size, mlp.activation)
    attention = llama.with_biases(config, attention)
    return LayerSpec(attention, ungated, parallel=config.use_parallel_residual)


def adjust_model(config: HFConfig, spec: ModelSpec) -> ModelSpec:
    return replace(spec, layer_norms=True)


FAMILY = Family(
    "gpt_neox",
    "GPTNeoXForCausalLM",
    TENSOR_NAMES,
    make_layer,
    adjust_model,
    has_window=False,
    has_partial_rope=True,
    # Pythia's queries reach 1,000, and in float16 its logprobs are off by up to 0.6.
    needs_float32=True,
    common_keys=common_keys,
    unused_tensors=lambda spec: [r"layers\.\d+\.attention\.(masked_)?bias$"],  # Causal masks.
)
