"""Qwen3-Next: Qwen3.5 with experts, whose DeltaNet projections are stored by key head."""

from dataclasses import replace

from jaxinfer.model.families import qwen3_5, qwen3_5_moe, qwen3_moe
from jaxinfer.model.family import HFConfig, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec

TENSOR_NAMES: TensorNames = {
    **qwen3_5_moe.TENSOR_NAMES,
    "attention.qkvz": ["linear_attn.in_proj_qkvz.weight"],
    "attention.gates": ["linear_attn.in_proj_ba.weight"],
}


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    mixer = qwen3_5.make_mixer(config, index, attention)
    if qwen3_moe.is_dense(config, index):
        return LayerSpec(mixer, mlp)
    return LayerSpec(mixer, qwen3_5_moe.make_experts(config, mlp, config.norm_topk_prob))


FAMILY = qwen3_5.with_mtp_head(
    replace(
        qwen3_5.FAMILY,
        model_type="qwen3_next",
        architecture="Qwen3NextForCausalLM",
        tensor_names=TENSOR_NAMES,
        make_layer=make_layer,
        wrappers=(),
    )
)
