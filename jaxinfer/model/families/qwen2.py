"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from dataclasses import replace

from jaxinfer.model.families import llama
from jaxinfer.model.family import Family, HFConfig
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    return LayerSpec(replace(attention, qkv_bias=True), mlp)


FAMILY = Family("qwen2", "Qwen2ForCausalLM", llama.TENSOR_NAMES, make_layer)
