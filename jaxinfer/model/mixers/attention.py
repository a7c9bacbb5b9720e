"""Grouped-query attention with rotary positions."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxinfer.model.cache import PagedCacheSpec
from jaxinfer.model.linear import project
from jaxinfer.model.matmul import all_reduce_dtype
from jaxinfer.model.norms import rms_norm
from jaxinfer.model.rope import Rope, Rotation, rotate, rotation_at
from jaxinfer.model.sharding import HeadCounts, head_layout
from jaxinfer.model.spec import HiddenStates, ModelSpec, TokenInputs
from jaxinfer.model.weights import Leaf, Linear, Tensor, describe_linear
from pallas_kernels import AttentionOptions

Heads = Float[Array, "tokens heads head_size"]


class AttentionContext(Protocol):
    """A pytree that knows which tokens see which, and how a layer's cache is kept.

    The engine's is `PagedContext`, and training uses `DenseContext`.
    """

    def attend(
        self, cache: Any, queries: Heads, keys: Heads, values: Heads, options: AttentionOptions
    ) -> tuple[Heads, Any]:
        """Stores the keys and values, and returns attention's output with the updated cache."""


@struct.dataclass
class AttentionWeights:
    qkv: Linear
    output: Linear
    query_norm: Leaf | None = None
    key_norm: Leaf | None = None


@dataclass(frozen=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope
    score_scale: float
    window: int | None = None
    score_cap: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norms: bool = False  # Whether each head's queries and keys are normalized before RoPE.

    @property
    def heads(self) -> HeadCounts:
        return HeadCounts(self.num_heads, self.num_kv_heads)

    @property
    def options(self) -> AttentionOptions:
        return AttentionOptions(self.score_scale, self.window, self.score_cap)

    def cache_spec(self, dtype: str) -> PagedCacheSpec:
        return PagedCacheSpec(self.heads, self.head_size, dtype, self.window)

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> AttentionWeights:
        hidden = {"hidden": spec.hidden_size}
        qkv = {"qkv_heads": self.num_heads + 2 * self.num_kv_heads, "head_size": self.head_size}
        attended = {"heads": self.num_heads, "head_size": self.head_size}
        norm = Tensor.of(head_size=self.head_size) if self.qk_norms else None
        return AttentionWeights(
            qkv=describe_linear(hidden, qkv, outputs_first, bias=self.qkv_bias, heads=self.heads),
            output=describe_linear(
                attended, hidden, outputs_first, bias=self.output_bias, heads=self.heads
            ),
            query_norm=norm,
            key_norm=norm,
        )

    def prepare(self, inputs: TokenInputs) -> Rotation:
        return rotation_at(self.rope, inputs.positions, inputs.extended_rope)

    def forward(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: AttentionWeights,
        x: HiddenStates,
        rotation: Rotation,
        context: AttentionContext,
        cache: Any,
    ) -> tuple[HiddenStates, Any]:
        queries, keys, values = self._project_qkv(spec, mesh, weights.qkv, x)
        queries = rotate(rms_norm(spec, weights.query_norm, queries), rotation)
        keys = rotate(rms_norm(spec, weights.key_norm, keys), rotation)
        queries, keys, values = (heads.astype(spec.dtype) for heads in (queries, keys, values))
        with jax.named_scope("attention"):
            attended, cache = context.attend(cache, queries, keys, values, self.options)
        with jax.named_scope("output_projection"):
            dtype = all_reduce_dtype(spec, mesh)
            return project(spec, mesh, weights.output, attended, dtype), cache

    def _project_qkv(
        self, spec: ModelSpec, mesh: Mesh, qkv: Linear, x: HiddenStates
    ) -> list[Heads]:
        layout = head_layout(self.heads, mesh.shape)
        devices, query_heads = layout.queries.shape
        # Each device's queries, keys and values lie together, so that none of this communicates.
        with jax.named_scope("qkv"):
            fused = project(spec, mesh, qkv, x).reshape(len(x), devices, -1, self.head_size)
        parts = jnp.split(fused, [query_heads, query_heads + layout.kv.shape[1]], axis=2)
        return [part.reshape(len(x), -1, self.head_size) for part in parts]


def score_caps(spec: ModelSpec) -> set[float | None]:
    """The distinct caps on attention scores. None stands for layers that have no cap."""
    mixers = (layer.mixer for layer in spec.layers)
    return {mixer.score_cap if isinstance(mixer, Attention) else None for mixer in mixers}
