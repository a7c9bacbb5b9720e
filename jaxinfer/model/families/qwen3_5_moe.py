"""Qwen3.5 with a mixture of experts in every layer, beside a gated shared expert."""

from dataclasses import replace
from typing import Any

from jaxinfer.model.families import qwen3_5, qwen3_moe
from jaxinfer.model.family import HFConfig, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.mlps.shared_expert import WithSharedExpert
from jaxinfer.model.spec import LayerSpec
from jaxinfer.model.stored_names import expert_names, mlp_names

TENSOR_NAMES: TensorNames = {
    **qwen3_5.TENSOR_NAMES,
    "feed_forward.routed.router": ["mlp.gate.weight"],
    **expert_names("feed_forward.routed"),
    **mlp_names("feed_forward.shared", "mlp.shared_expert"),
    "feed_forward.shared_gate": ["mlp.shared_expert_gate.weight"],
}


def common_keys(config: HFConfig, index: int) -> dict[str, Any]:
    return {"intermediate_size": config.shared_expert_intermediate_size}


def make_experts(config: HFConfig, mlp: GatedMLP, renormalize: bool) -> WithSharedExpert:
    shared = replace(mlp, intermediate_size=config.shared_expert_intermediate_size)
    return WithSharedExpert(qwen3_moe.make_experts(config, mlp, renormalize), shared, gated=True)


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    experts = make_experts(config, mlp, renormalize=True)
    return LayerSpec(qwen3_5.make_mixer(config, index, attention), experts)


FAMILY = qwen3_5.with_mtp_head(
    replace(
        qwen3_5.FAMILY,
        model_type="qwen3_5_moe_text",
        architecture="Qwen3_5MoeForCausalLM",
        tensor_names=TENSOR_NAMES,
        make_layer=make_layer,
        common_keys=common_keys,
        wrappers=("qwen3_5_moe",),
    )
)
