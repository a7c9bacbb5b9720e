"""Grouped-query attention with rotary positions."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxinfer.model.cache import PagedCacheSpec
from jaxinfer.model.linear import project
from jaxinfer.model.matmul import all_reduce_dtype
from jaxinfer.model.norms import norm
from jaxinfer.model.rope import Rope, rotate, rotation_at
from jaxinfer.model.sharding import HeadCounts, head_layout
from jaxinfer.model.spec import HiddenStates, ModelSpec, TokenInputs
from jaxinfer.model.weights import Leaf, Linear, Tensor, describe_linear
from pallas_kernels import AttentionOptions

Heads = Float[Array, "tokens heads head_size"]
QKV = tuple[Heads, Heads | None, Heads | None]


class AttentionContext(Protocol):
    """A pytree that knows which tokens see which, and how a layer's cache is kept.

    The engine's is `PagedContext`, and training uses `DenseContext`.
    """

    def attend(
        self,
        cache: Any,
        queries: Heads,
        keys: Heads | None,
        values: Heads | None,
        options: AttentionOptions,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Heads, Any]:
        """Stores the keys and values, and returns attention's output with the updated cache.

        A latent cache gets no values, and a layer that reads another's cache gives neither.
        """


@struct.dataclass
class AttentionWeights:
    qkv: Linear
    output: Linear
    query_norm: Leaf = None
    key_norm: Leaf = None
    sinks: Leaf = None


@dataclass(frozen=True)
class Attention:
    """A variant overrides `projected_axis`, `make_qkv` or `finish_heads`."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope | None
    score_scale: float
    window: int | None = None
    score_cap: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norms: bool = False  # Whether each head's queries and keys are normalized before RoPE.
    sinks: bool = False  # Whether each head has a logit that joins its softmax, with no value.

    @classmethod
    def like(cls, other: "Attention", **changes: Any) -> Self:
        """Makes a variant with the settings of a plain attention."""
        return cls(**vars(other) | changes)

    @property
    def heads(self) -> HeadCounts:
        return HeadCounts(self.num_heads, self.num_kv_heads)

    @property
    def options(self) -> AttentionOptions:
        return AttentionOptions(self.score_scale, self.window, self.score_cap)

    @property
    def projected_axis(self) -> str:
        """It says which heads the input is projected to. See `sharding.HEAD_AXES`."""
        return "qkv_heads"

    def cache_spec(self, dtype: str) -> PagedCacheSpec:
        return PagedCacheSpec(self.heads, self.head_size, dtype, self.window, has_sinks=self.sinks)

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> AttentionWeights:
        hidden = {"hidden": spec.hidden_size}
        axis = self.projected_axis
        qkv = {axis: sum(self.heads.along(axis)), "head_size": self.head_size}
        attended = {"heads": self.num_heads, "head_size": self.head_size}
        head_norm = Tensor.of(head_size=self.head_size) if self.qk_norms else None
        sinks = Tensor(("heads",), (self.num_heads,), heads=self.heads, dtype="float32")
        return AttentionWeights(
            qkv=describe_linear(hidden, qkv, outputs_first, bias=self.qkv_bias, heads=self.heads),
            output=describe_linear(
                attended, hidden, outputs_first, bias=self.output_bias, heads=self.heads
            ),
            query_norm=head_norm,
            key_norm=head_norm,
            sinks=sinks if self.sinks else None,
        )

    def prepare(self, inputs: TokenInputs) -> Any:
        return self.rope and rotation_at(self.rope, inputs.positions, inputs.extended_rope)

    def forward(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: AttentionWeights,
        x: HiddenStates,
        prepared: Any,
        context: AttentionContext,
        cache: Any,
    ) -> tuple[HiddenStates, Any]:
        projected = self._project(spec, mesh, weights.qkv, x)
        qkv = self.make_qkv(spec, mesh, weights, projected, prepared)
        queries, keys, values = jax.tree.map(lambda heads: heads.astype(spec.dtype), qkv)
        with jax.named_scope("attention"):
            attended, cache = context.attend(
                cache, queries, keys, values, self.options, weights.sinks
            )
        attended = self.finish_heads(attended, projected)
        with jax.named_scope("output_projection"):
            dtype = all_reduce_dtype(spec, mesh)
            return project(spec, mesh, weights.output, attended, dtype), cache

    def make_qkv(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: AttentionWeights,
        projected: list[Heads],
        prepared: Any,
    ) -> QKV:
        """Normalizes and rotates the projected heads."""
        queries, keys, values = projected
        queries = rotate(norm(spec, weights.query_norm, queries), prepared)
        keys = rotate(norm(spec, weights.key_norm, keys), prepared)
        return queries, keys, values

    def finish_heads(self, attended: Heads, projected: list[Heads]) -> Heads:
        """Returns what the output projection reads."""
        return attended

    def _project(self, spec: ModelSpec, mesh: Mesh, qkv: Linear, x: HiddenStates) -> list[Heads]:
        kinds = head_layout(self.heads, mesh.shape).along(self.projected_axis)
        devices = len(kinds[0])
        # Each device's queries, keys and values lie together, so that none of this communicates.
        with jax.named_scope("qkv"):
            fused = project(spec, mesh, qkv, x).reshape(len(x), devices, -1, self.head_size)
        parts = jnp.split(fused, list(accumulate(held.shape[1] for held in kinds[:-1])), axis=2)
        return [part.reshape(len(x), -1, self.head_size) for part in parts]


def score_caps(spec: ModelSpec) -> set[float | None]:
    """The distinct caps on attention scores. None stands for layers that have no cap."""
    mixers = (layer.mixer for layer in spec.layers)
    return {mixer.score_cap if isinstance(mixer, Attention) else None for mixer in mixers}
