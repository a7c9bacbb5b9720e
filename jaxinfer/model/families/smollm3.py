"""SmolLM3: Llama with no RoPE in some layers."""

from dataclasses import replace

from jaxinfer.model.families import llama
from jaxinfer.model.family import Family, HFConfig
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    if not config.no_rope_layers[index]:  # Despite its name, the list has 1 where RoPE is used.
        attention = replace(attention, rope=None)
    return llama.make_layer(config, index, attention, mlp)


FAMILY = Family("smollm3", "SmolLM3ForCausalLM", llama.TENSOR_NAMES, make_layer)
