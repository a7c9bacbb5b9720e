"""GLM-4.5 to 4.7: plain attention with RoPE on half of a head, and DeepSeek V3's experts."""

from dataclasses import replace

from jaxinfer.model.families import deepseek_v3, qwen3
from jaxinfer.model.family import Family, HFConfig, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec

TENSOR_NAMES: TensorNames = {**qwen3.TENSOR_NAMES, **deepseek_v3.EXPERT_NAMES}


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    attention = replace(attention, qkv_bias=config.attention_bias, qk_norms=config.use_qk_norm)
    return LayerSpec(attention, deepseek_v3.make_mlp(config, index, mlp))


FAMILY = Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    TENSOR_NAMES,
    make_layer,
    has_window=False,
    has_partial_rope=True,
    unused_tensors=deepseek_v3.mtp_layer,
)
