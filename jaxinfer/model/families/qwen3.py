"""Qwen3: Llama with a norm on each head's queries and keys."""

from dataclasses import replace

from jaxinfer.model.families import llama
from jaxinfer.model.family import Family, HFConfig, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec

TENSOR_NAMES: TensorNames = {
    **llama.TENSOR_NAMES,
    "attention.query_norm": ["self_attn.q_norm.weight"],
    "attention.key_norm": ["self_attn.k_norm.weight"],
}


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    return LayerSpec(replace(llama.with_biases(config, attention), qk_norms=True), mlp)


FAMILY = Family("qwen3", "Qwen3ForCausalLM", TENSOR_NAMES, make_layer)
