"""OLMo's attention, which normalizes the queries of all heads together, and the keys likewise."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array

from jaxinfer.model.mixers.attention import QKV, Attention, AttentionWeights, Heads
from jaxinfer.model.rope import rotate
from jaxinfer.model.sharding import PADDING, head_layout, sharding, tensor_parallel_size
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor
from pallas_kernels import sum_rows


@dataclass(frozen=True)
class OlmoAttention(Attention):
    clip: float | None = None  # It bounds the queries, keys and values after the norms.

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> AttentionWeights:
        def head_norm(axis: str, num_heads: int) -> Tensor:
            return Tensor((axis, "head_size"), (num_heads, self.head_size), heads=self.heads)

        return replace(
            super().describe_weights(spec, outputs_first),
            query_norm=head_norm("heads", self.num_heads),
            key_norm=head_norm("kv_heads", self.num_kv_heads),
        )

    def make_qkv(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: AttentionWeights,
        projected: list[Heads],
        prepared: Any,
    ) -> QKV:
        queries, keys, values = projected
        layout = head_layout(self.heads, mesh.shape)
        queries = _unit_rms_over_heads(spec, mesh, queries, layout.queries) * weights.query_norm
        keys = _unit_rms_over_heads(spec, mesh, keys, layout.kv) * weights.key_norm
        if self.clip is not None:
            queries, keys, values = (x.clip(-self.clip, self.clip) for x in (queries, keys, values))
        return rotate(queries, prepared), rotate(keys, prepared), values


def _unit_rms_over_heads(spec: ModelSpec, mesh: Mesh, x: Heads, held: np.ndarray) -> Array:
    """`held` names the model's head at each place. One that several devices hold counts once."""
    by_head = sum_rows(x * x, spec.batch_invariant)[..., 0]
    if tensor_parallel_size(mesh.shape) > 1:
        # Every device adds up all heads itself, so that no collective chooses the order.
        by_head = lax.with_sharding_constraint(by_head, sharding(mesh))
        heads, places = np.unique(held, return_index=True)
        by_head = jnp.take(by_head, places[heads != PADDING], axis=1)
    mean_square = sum_rows(by_head, spec.batch_invariant) / (by_head.shape[1] * x.shape[2])
    return x * lax.rsqrt(mean_square + spec.norm_epsilon)[..., None]
