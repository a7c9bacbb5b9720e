"""Qwen3.5's dense text models: Gated DeltaNet in most layers, and gated attention in the rest."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxinfer.model.cache import RecurrentCacheSpec
from jaxinfer.model.families import llama, qwen3
from jaxinfer.model.family import Family, HFConfig, Rearranged, TensorNames, Ways, require_setting
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mixers.delta_net import GatedDeltaNet
from jaxinfer.model.mixers.gated_attention import GatedAttention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec, Mixer, ModelSpec


def _gates_beside_queries(layer: Any) -> Ways:
    """`q_proj` has each head's query and then its gate."""
    ends = np.cumsum(layer.mixer.heads.along("gated_qkv_heads"))

    def rows(outputs: np.ndarray) -> list[np.ndarray]:
        queries, gates, keys, values = np.split(outputs, ends[:-1])
        return [np.stack([queries, gates], axis=1), keys, values]

    return [Rearranged(tuple(f"self_attn.{kind}_proj.{{param}}" for kind in "qkv"), rows)]


def _kind_by_kind(layer: Any, *names: str) -> Ways:
    """The first tensor has all queries, all keys and all values. A second has the output gates."""
    state = layer.mixer.state
    ends = [state.key_size, 2 * state.key_size, state.conv_channels]

    def rows(outputs: np.ndarray) -> list[np.ndarray]:
        *qkv, gates = np.split(outputs, ends, axis=1)
        return [np.concatenate(qkv, axis=None), gates][: len(names)]

    return [Rearranged(tuple(f"linear_attn.{name}.weight" for name in names), rows)]


def _output_projection(layer: Any) -> Ways:
    is_recurrent = isinstance(layer.mixer, GatedDeltaNet)
    return ["linear_attn.out_proj.weight" if is_recurrent else "self_attn.o_proj.{param}"]


TENSOR_NAMES: TensorNames = {
    **qwen3.TENSOR_NAMES,
    "attention.qkv": _gates_beside_queries,
    "attention.qkvz": lambda layer: _kind_by_kind(layer, "in_proj_qkv", "in_proj_z"),
    "attention.gates": [
        Rearranged(
            ("linear_attn.in_proj_b.weight", "linear_attn.in_proj_a.weight"),
            lambda outputs: [outputs[:, 0], outputs[:, 1]],
        )
    ],
    "attention.conv": lambda layer: _kind_by_kind(layer, "conv1d"),
    "attention.log_decay_rate": ["linear_attn.A_log"],
    "attention.time_step_bias": ["linear_attn.dt_bias"],
    "attention.output_scale": ["linear_attn.norm.weight"],
    "attention.output": _output_projection,
}


def make_mixer(config: HFConfig, index: int, attention: Attention) -> Mixer:
    if config.layer_types[index] != "linear_attention":
        return GatedAttention.like(llama.with_biases(config, attention), qk_norms=True)
    require_setting(config, "hidden_act", "silu", "swish")
    require_setting(config, "output_gate_type", "silu", "swish")
    state = RecurrentCacheSpec(
        num_key_heads=config.linear_num_key_heads,
        num_value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        conv_taps=config.linear_conv_kernel_dim,
    )
    return GatedDeltaNet(state)


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    return LayerSpec(make_mixer(config, index, attention), mlp)


def adjust_model(config: HFConfig, spec: ModelSpec) -> ModelSpec:
    return replace(spec, norm_offset=1.0)


def with_mtp_head(family: Family) -> Family:
    """The head is one more attention layer, with weights under "mtp."."""
    head_names: TensorNames = {
        **family.tensor_names,
        "final_norm": ["mtp.norm.weight"],
        "prologue.embedding_norm": ["mtp.pre_fc_norm_embedding.weight"],
        "prologue.hidden_norm": ["mtp.pre_fc_norm_hidden.weight"],
        "prologue.projection": ["mtp.fc.weight"],
    }
    head = replace(
        family,
        tensor_names=head_names,
        layer_prefix="mtp.layers",
        unused_tensors=lambda spec: [r"layers\.", r"norm\.weight$"],
    )
    return replace(family, mtp_head=head, unused_tensors=lambda spec: [r"mtp\."])


FAMILY = with_mtp_head(
    Family(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        TENSOR_NAMES,
        make_layer,
        adjust_model,
        has_window=False,
        has_partial_rope=True,
        own_layer_types=("linear_attention",),
        wrappers=("qwen3_5",),
    )
)
