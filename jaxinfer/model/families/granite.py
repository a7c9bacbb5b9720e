"""Granite: Llama with a factor for the embedding, the scores, each branch and the logits."""

from dataclasses import replace

from jaxinfer.model.families import llama
from jaxinfer.model.family import Family, HFConfig
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec, ModelSpec


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    attention = replace(attention, score_scale=config.attention_multiplier)
    layer = llama.make_layer(config, index, attention, mlp)
    return replace(layer, residual_scale=config.residual_multiplier)


def adjust_model(config: HFConfig, spec: ModelSpec) -> ModelSpec:
    return replace(
        spec, embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling
    )


FAMILY = Family(
    "granite", "GraniteForCausalLM", llama.TENSOR_NAMES, make_layer, adjust_model, has_window=False
)
