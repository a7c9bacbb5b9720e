"""Ministral 3: Mistral whose queries grow with each multiple of its original context length."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from jaxinfer.model.families import llama
from jaxinfer.model.family import Family, HFConfig
from jaxinfer.model.mixers.attention import QKV, Attention, AttentionWeights, Heads
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec, ModelSpec, TokenInputs


@dataclass(frozen=True)
class LengthScaledAttention(Attention):
    beta: float = 0.0
    original_length: int = 1

    def prepare(self, inputs: TokenInputs) -> tuple[Any, Array]:
        multiples = inputs.positions // self.original_length
        return super().prepare(inputs), 1 + self.beta * jnp.log1p(multiples)

    def make_qkv(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: AttentionWeights,
        projected: list[Heads],
        prepared: Any,
    ) -> QKV:
        rotation, query_scales = prepared
        queries, keys, values = super().make_qkv(spec, mesh, weights, projected, rotation)
        return queries * query_scales[:, None, None], keys, values


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    rope = config.rope_parameters
    for key in ("llama_4_scaling_beta", "original_max_position_embeddings"):
        if rope.get(key) is None:
            raise ValueError(f"config.json: Ministral 3's rope_parameters need {key}")
    mixer = LengthScaledAttention.like(
        attention,
        beta=rope["llama_4_scaling_beta"],
        original_length=rope["original_max_position_embeddings"],
    )
    return LayerSpec(mixer, mlp)


FAMILY = Family(
    "ministral3", "Ministral3ForCausalLM", llama.TENSOR_NAMES, make_layer, wrappers=("mistral3",)
)
