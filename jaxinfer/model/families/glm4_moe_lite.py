"""GLM-4.7-Flash: DeepSeek V3 with a list of which layers have experts."""

from dataclasses import replace

from jaxinfer.model.families import deepseek_v3
from jaxinfer.model.family import HFConfig
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    mixer = deepseek_v3.make_attention(config, attention, config.rope_interleave)
    has_experts = config.mlp_layer_types[index] == "sparse"
    return LayerSpec(mixer, deepseek_v3.make_experts(config, mlp) if has_experts else mlp)


FAMILY = replace(
    deepseek_v3.FAMILY,
    model_type="glm4_moe_lite",
    architecture="Glm4MoeLiteForCausalLM",
    make_layer=make_layer,
)
