"""DeepSeek V3 and R1: latent attention, and experts chosen by group beside a shared one."""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from jaxinfer.model.families import llama
from jaxinfer.model.family import (
    NOT_OURS,
    Family,
    HFConfig,
    Rearranged,
    TensorNames,
    Ways,
    require_setting,
)
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mixers.latent_attention import LatentAttention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.mlps.grouped_experts import GroupedExperts
from jaxinfer.model.mlps.shared_expert import WithSharedExpert
from jaxinfer.model.spec import MLP, LayerSpec, ModelSpec
from jaxinfer.model.stored_names import expert_names, mlp_names


def _latents(layer: Any) -> Ways:
    rank = layer.mixer.query_rank
    cached = "self_attn.kv_a_proj_with_mqa.{param}"
    if not rank:
        return [cached]
    return [Rearranged(("self_attn.q_a_proj.{param}", cached), lambda rows: np.split(rows, [rank]))]


def _part_of_kv_b(rows_before: int, rows_after: int) -> Ways:
    """For each head, `kv_b_proj` has the rows of its key and then those of its value."""

    def rows(outputs: np.ndarray) -> list[np.ndarray]:
        return [np.pad(outputs, ((0, 0), (rows_before, rows_after)), constant_values=NOT_OURS)]

    return [Rearranged(("self_attn.kv_b_proj.weight",), rows)]


EXPERT_NAMES: TensorNames = {
    "feed_forward.routed.router": ["mlp.gate.weight"],
    "feed_forward.routed.choice_bias": ["mlp.gate.e_score_correction_bias"],
    **expert_names("feed_forward.routed"),
    **mlp_names("feed_forward.shared", "mlp.shared_experts"),
}
TENSOR_NAMES: TensorNames = {
    **llama.TENSOR_NAMES,
    **EXPERT_NAMES,
    "attention.latents": _latents,
    "attention.query_norm": ["self_attn.q_a_layernorm.weight"],
    "attention.latent_norm": ["self_attn.kv_a_layernorm.weight"],
    "attention.query": ["self_attn.q_b_proj.weight", "self_attn.q_proj.weight"],
    "attention.key_up": lambda layer: _part_of_kv_b(0, layer.mixer.value_size),
    "attention.value_up": lambda layer: _part_of_kv_b(layer.mixer.plain_size, 0),
}


def common_keys(config: HFConfig, index: int) -> dict[str, Any]:
    return {"head_dim": config.qk_rope_head_dim, "num_key_value_heads": 1}


def make_attention(config: HFConfig, attention: Attention, adjacent_pairs: bool) -> LatentAttention:
    assert attention.rope
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    rope = config.rope_parameters
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    return LatentAttention(
        num_heads=attention.num_heads,
        query_rank=config.q_lora_rank or 0,
        latent_size=config.kv_lora_rank,
        plain_size=config.qk_nope_head_dim,
        rotated_size=config.qk_rope_head_dim,
        value_size=config.v_head_dim,
        rope=attention.rope,
        score_scale=scale,
        adjacent_pairs=adjacent_pairs,
        bias=config.attention_bias,
    )


def make_experts(
    config: HFConfig,
    mlp: GatedMLP,
    scoring: Literal["softmax", "sigmoid"] = "sigmoid",
    by_group: bool = True,
) -> WithSharedExpert:
    require_setting(config, "scoring_func", scoring)
    require_setting(config, "moe_layer_freq", 1)
    size = config.moe_intermediate_size
    routed = GroupedExperts(
        expert=GatedMLP(size, mlp.activation),
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        renormalize=bool(config.norm_topk_prob),
        scoring=scoring,
        num_groups=config.n_group if by_group else 1,
        top_groups=config.topk_group if by_group else 1,
        scale=config.routed_scaling_factor,
    )
    return WithSharedExpert(routed, replace(mlp, intermediate_size=size * config.n_shared_experts))


def make_mlp(config: HFConfig, index: int, mlp: GatedMLP) -> MLP:
    return mlp if index < config.first_k_dense_replace else make_experts(config, mlp)


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    mixer = make_attention(config, attention, bool(config.rope_interleave))
    return LayerSpec(mixer, make_mlp(config, index, mlp))


def mtp_layer(spec: ModelSpec) -> list[str]:
    """The layer after the last is an MTP head."""
    return [rf"layers\.{len(spec.layers)}\."]


FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    TENSOR_NAMES,
    make_layer,
    has_window=False,
    common_keys=common_keys,
    unused_tensors=mtp_layer,
)
