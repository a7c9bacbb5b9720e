"""Qwen3-MoE: Qwen3 with a mixture of experts in most layers."""

from dataclasses import replace

from jaxinfer.model.families import qwen3
from jaxinfer.model.family import Family, HFConfig, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.experts import MixtureOfExperts
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec
from jaxinfer.model.stored_names import expert_names, mlp_names

_DENSE = mlp_names("feed_forward", "mlp")
TENSOR_NAMES: TensorNames = {
    **qwen3.TENSOR_NAMES,
    "feed_forward.router": ["mlp.gate.weight"],
    **{name: [*_DENSE[name], *ways] for name, ways in expert_names("feed_forward").items()},
}


def is_dense(config: HFConfig, index: int) -> bool:
    return index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step != 0


def make_experts(config: HFConfig, mlp: GatedMLP, renormalize: bool) -> MixtureOfExperts:
    expert = replace(mlp, intermediate_size=config.moe_intermediate_size)
    return MixtureOfExperts(expert, config.num_experts, config.num_experts_per_tok, renormalize)


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    dense = qwen3.make_layer(config, index, attention, mlp)
    if is_dense(config, index):
        return dense
    return replace(dense, mlp=make_experts(config, mlp, config.norm_topk_prob))


FAMILY = Family("qwen3_moe", "Qwen3MoeForCausalLM", TENSOR_NAMES, make_layer)
