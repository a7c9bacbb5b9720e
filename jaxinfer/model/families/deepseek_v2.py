"""DeepSeek V2 and V2-Lite: V3 with a softmax router, whose weights are not renormalized."""

from dataclasses import replace

from jaxinfer.model.families import deepseek_v3
from jaxinfer.model.family import Family, HFConfig, require_setting
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    require_setting(config, "topk_method", "greedy", "group_limited_greedy")
    require_setting(config, "norm_topk_prob", False)
    mixer = deepseek_v3.make_attention(config, attention, adjacent_pairs=True)
    mlp = replace(mlp, bias=config.mlp_bias)
    if index < config.first_k_dense_replace:
        return LayerSpec(mixer, mlp)
    by_group = config.topk_method == "group_limited_greedy"
    return LayerSpec(mixer, deepseek_v3.make_experts(config, mlp, "softmax", by_group))


FAMILY = Family(
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    deepseek_v3.TENSOR_NAMES,
    make_layer,
    has_window=False,
    common_keys=deepseek_v3.common_keys,
)
