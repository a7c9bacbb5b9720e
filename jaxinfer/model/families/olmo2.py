"""OLMo 2: it normalizes the outputs of attention and of the MLP, and not their inputs."""

from jaxinfer.model.families import llama, qwen3
from jaxinfer.model.family import Family, HFConfig, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mixers.olmo_attention import OlmoAttention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec

TENSOR_NAMES: TensorNames = {
    **qwen3.TENSOR_NAMES,
    "attention_output_norm": ["post_attention_layernorm.weight"],
    "feed_forward_output_norm": ["post_feedforward_layernorm.weight"],
}


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    mixer = OlmoAttention.like(llama.with_biases(config, attention))
    return LayerSpec(mixer, mlp, output_norms=True, mixer_norm=False, mlp_norm=False)


FAMILY = Family("olmo2", "Olmo2ForCausalLM", TENSOR_NAMES, make_layer, has_window=False)
