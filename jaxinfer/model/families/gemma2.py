"""Gemma 2: four norms in a layer, each scaling by 1 + weight, and caps on scores and logits."""

from dataclasses import replace

from jaxinfer.model.families import llama
from jaxinfer.model.family import Family, HFConfig, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec, ModelSpec

TENSOR_NAMES: TensorNames = {
    **llama.TENSOR_NAMES,
    "attention_output_norm": ["post_attention_layernorm.weight"],
    "feed_forward_norm": ["pre_feedforward_layernorm.weight"],
    "feed_forward_output_norm": ["post_feedforward_layernorm.weight"],
}


def with_scale_and_biases(config: HFConfig, attention: Attention) -> Attention:
    score_scale = config.query_pre_attn_scalar**-0.5
    return replace(llama.with_biases(config, attention), score_scale=score_scale)


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    attention = with_scale_and_biases(config, attention)
    attention = replace(attention, score_cap=config.attn_logit_softcapping)
    return LayerSpec(attention, mlp, output_norms=True)


def adjust_model(config: HFConfig, spec: ModelSpec) -> ModelSpec:
    return replace(
        spec,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )


FAMILY = Family("gemma2", "Gemma2ForCausalLM", TENSOR_NAMES, make_layer, adjust_model)
