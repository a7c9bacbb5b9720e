"""Qwen3.5's attention, in which each head's output is scaled by a gate of its own."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from jaxinfer.model.mixers.attention import QKV, Attention, AttentionWeights, Heads
from jaxinfer.model.spec import ModelSpec


@dataclass(frozen=True)
class GatedAttention(Attention):
    @property
    def projected_axis(self) -> str:
        return "gated_qkv_heads"

    def make_qkv(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: AttentionWeights,
        projected: list[Heads],
        prepared: Any,
    ) -> QKV:
        queries, _, keys, values = projected
        return super().make_qkv(spec, mesh, weights, [queries, keys, values], prepared)

    def finish_heads(self, attended: Heads, projected: list[Heads]) -> Heads:
        _, gates, _, _ = projected
        return attended * jax.nn.sigmoid(gates)
