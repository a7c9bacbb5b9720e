"""Gemma 4's attention, which normalizes its values, and may save on keys and values in two ways."""

from dataclasses import dataclass, replace
from typing import Any

from jax.sharding import Mesh

from jaxinfer.model.cache import PagedCacheSpec
from jaxinfer.model.mixers.attention import QKV, Attention, AttentionWeights, Heads
from jaxinfer.model.norms import norm, unit_rms
from jaxinfer.model.rope import rotate
from jaxinfer.model.spec import ModelSpec


@dataclass(frozen=True)
class Gemma4Attention(Attention):
    values_from_keys: bool = False  # Whether one projection serves both, before the keys' norm.
    cache_owner: int | None = None  # If it is set, the layer attends that layer's keys and values.

    @property
    def projected_axis(self) -> str:
        if self.cache_owner is not None:
            return "heads"
        return "qk_heads" if self.values_from_keys else "qkv_heads"

    def cache_spec(self, dtype: str) -> PagedCacheSpec:
        return replace(super().cache_spec(dtype), owner=self.cache_owner)

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> AttentionWeights:
        weights = super().describe_weights(spec, outputs_first)
        return weights if self.cache_owner is None else replace(weights, key_norm=None)

    def make_qkv(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: AttentionWeights,
        projected: list[Heads],
        prepared: Any,
    ) -> QKV:
        if self.cache_owner is not None:
            (queries,) = projected
            return rotate(norm(spec, weights.query_norm, queries), prepared), None, None
        queries, keys = projected[:2]
        values = unit_rms(spec, keys if self.values_from_keys else projected[2])
        return super().make_qkv(spec, mesh, weights, [queries, keys, values], prepared)
