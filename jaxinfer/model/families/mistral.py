"""Mistral, and Mistral Small's text model: Llama with a sliding window."""

from jaxinfer.model.families import llama
from jaxinfer.model.family import Family, HFConfig
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    return LayerSpec(attention, mlp)


FAMILY = Family(
    "mistral", "MistralForCausalLM", llama.TENSOR_NAMES, make_layer, wrappers=("mistral3",)
)
