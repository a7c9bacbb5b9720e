"""Gemma 3's text models: Gemma 2 with norms on the queries and keys in place of the score cap."""

from dataclasses import replace

from jaxinfer.model.families import gemma2
from jaxinfer.model.family import Family, HFConfig, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec

TENSOR_NAMES: TensorNames = {
    **gemma2.TENSOR_NAMES,
    "attention.query_norm": ["self_attn.q_norm.weight"],
    "attention.key_norm": ["self_attn.k_norm.weight"],
}


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    # Its config still has a score cap, which transformers does not apply.
    attention = replace(gemma2.with_scale_and_biases(config, attention), qk_norms=True)
    return LayerSpec(attention, mlp, output_norms=True)


FAMILY = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    TENSOR_NAMES,
    make_layer,
    gemma2.adjust_model,
    wrappers=("gemma3",),
)
