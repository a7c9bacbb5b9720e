"""Llama 2 and 3, and the many models in its format, such as Yi and SmolLM2."""

from dataclasses import replace

from jaxinfer.model.family import Family, HFConfig, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec
from jaxinfer.model.stored_names import mlp_names

# Some checkpoints, such as Phi-3's, store the joined matrices as one tensor.
TENSOR_NAMES: TensorNames = {
    "embedding": ["embed_tokens.weight"],
    "attention_norm": ["input_layernorm.weight"],
    "attention.qkv": [
        ("self_attn.q_proj.{param}", "self_attn.k_proj.{param}", "self_attn.v_proj.{param}"),
        "self_attn.qkv_proj.{param}",
    ],
    "attention.output": ["self_attn.o_proj.{param}"],
    "feed_forward_norm": ["post_attention_layernorm.weight"],
    **mlp_names("feed_forward", "mlp"),
    "final_norm": ["norm.weight"],
    "head": ["lm_head.weight"],
}


def with_biases(config: HFConfig, attention: Attention) -> Attention:
    return replace(attention, qkv_bias=config.attention_bias, output_bias=config.attention_bias)


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    return LayerSpec(with_biases(config, attention), replace(mlp, bias=config.mlp_bias))


FAMILY = Family("llama", "LlamaForCausalLM", TENSOR_NAMES, make_layer, has_window=False)
