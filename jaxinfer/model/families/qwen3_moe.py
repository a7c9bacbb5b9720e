"""Qwen3-MoE: Qwen3 with a mixture of experts in most layers."""

from dataclasses import replace

from jaxinfer.model.families import qwen3
from jaxinfer.model.family import Family, HFConfig, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.experts import MixtureOfExperts
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec

TENSOR_NAMES: TensorNames = {
    **qwen3.TENSOR_NAMES,
    "feed_forward.router": ["mlp.gate.weight"],
    "feed_forward.gate_up": [
        *qwen3.TENSOR_NAMES["feed_forward.gate_up"],
        ("mlp.experts.{expert}.gate_proj.weight", "mlp.experts.{expert}.up_proj.weight"),
        "mlp.experts.gate_up_proj",
    ],
    "feed_forward.down": [
        *qwen3.TENSOR_NAMES["feed_forward.down"],
        "mlp.experts.{expert}.down_proj.weight",
        "mlp.experts.down_proj",
    ],
}


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    dense = qwen3.make_layer(config, index, attention, mlp)
    if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        return dense
    experts = MixtureOfExperts(
        expert=replace(mlp, intermediate_size=config.moe_intermediate_size),
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
    )
    return replace(dense, mlp=experts)


FAMILY = Family("qwen3_moe", "Qwen3MoeForCausalLM", TENSOR_NAMES, make_layer)
