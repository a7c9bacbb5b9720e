"""OLMoE: Llama with OLMo's attention, and a mixture of experts in every layer."""

from jaxinfer.model.families import llama, qwen3_moe
from jaxinfer.model.family import Family, HFConfig
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mixers.olmo_attention import OlmoAttention
from jaxinfer.model.mlps.experts import MixtureOfExperts
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    mixer = OlmoAttention.like(llama.with_biases(config, attention), clip=config.clip_qkv)
    top_k = config.num_experts_per_tok
    return LayerSpec(mixer, MixtureOfExperts(mlp, config.num_experts, top_k, config.norm_topk_prob))


FAMILY = Family("olmoe", "OlmoeForCausalLM", qwen3_moe.TENSOR_NAMES, make_layer, has_window=False)
