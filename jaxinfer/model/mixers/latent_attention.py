"""DeepSeek's multi-head latent attention (MLA), with the up-projections absorbed.

The cache holds one latent and one rotated key for each token, which all heads share. No head's keys
or values are ever expanded: the keys' projection is applied to the queries, and the values' to
attention's output. Prefill does so too, and a token is then computed alike in any step.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh

from jaxinfer.model.cache import PagedCacheSpec
from jaxinfer.model.linear import project
from jaxinfer.model.matmul import all_reduce_dtype, matmul_by_head
from jaxinfer.model.mixers.attention import AttentionContext, Heads
from jaxinfer.model.norms import unit_rms
from jaxinfer.model.rope import Rope, Rotation, rotate, rotation_at
from jaxinfer.model.sharding import HeadCounts, head_layout
from jaxinfer.model.spec import HiddenStates, ModelSpec, TokenInputs
from jaxinfer.model.weights import Leaf, Linear, Tensor, describe_linear
from pallas_kernels import AttentionOptions

LATENT_NORM_EPSILON = 1e-6  # The two norms ignore the config's.


@struct.dataclass
class LatentWeights:
    latents: Linear  # It gives the queries' latent if there is one, the cached latent, and the key.
    query_norm: Leaf  # It is None if the queries have no latent.
    latent_norm: Leaf
    query: Linear
    key_up: Leaf
    value_up: Leaf
    output: Linear


@dataclass(frozen=True)
class LatentAttention:
    num_heads: int
    query_rank: int  # If it is 0, the queries come straight from the hidden states.
    latent_size: int
    plain_size: int  # The part of a head's query and key that is not rotated.
    rotated_size: int
    value_size: int
    rope: Rope
    score_scale: float
    adjacent_pairs: bool = True  # Whether RoPE pairs neighbours, and not a head's two halves.
    bias: bool = False

    @property
    def heads(self) -> HeadCounts:
        return HeadCounts(self.num_heads, 1)

    def cache_spec(self, dtype: str) -> PagedCacheSpec:
        cached_size = self.latent_size + self.rotated_size
        return PagedCacheSpec(self.heads, cached_size, dtype, value_size=self.latent_size)

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> LatentWeights:
        hidden = {"hidden": spec.hidden_size}
        latents = {"latents": self.query_rank + self.latent_size + self.rotated_size}
        query_inputs = {"query_rank": self.query_rank} if self.query_rank else hidden
        queries = {"heads": self.num_heads, "head_size": self.plain_size + self.rotated_size}
        attended = {"heads": self.num_heads, "head_size": self.value_size}

        def up(size: int) -> Tensor:
            shape = self.num_heads, size, self.latent_size
            return Tensor(("heads", "head_size", "latent"), shape, ("latent",), self.heads)

        return LatentWeights(
            latents=describe_linear(hidden, latents, outputs_first, bias=self.bias),
            query_norm=Tensor.of(**query_inputs) if self.query_rank else None,
            latent_norm=Tensor.of(latent=self.latent_size),
            query=describe_linear(query_inputs, queries, outputs_first, heads=self.heads),
            key_up=up(self.plain_size),
            value_up=up(self.value_size),
            output=describe_linear(
                attended, hidden, outputs_first, bias=self.bias, heads=self.heads
            ),
        )

    def prepare(self, inputs: TokenInputs) -> Rotation:
        return rotation_at(self.rope, inputs.positions, inputs.extended_rope)

    def forward(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: LatentWeights,
        x: HiddenStates,
        rotation: Rotation,
        context: AttentionContext,
        cache: Any,
    ) -> tuple[HiddenStates, Any]:
        with jax.named_scope("qkv"):
            queries, keys = self._queries_and_keys(spec, mesh, weights, x, rotation)
        options = AttentionOptions(self.score_scale, value_size=self.latent_size)
        with jax.named_scope("attention"):
            attended, cache = context.attend(cache, queries, keys, None, options)
        with jax.named_scope("output_projection"):
            values = matmul_by_head(spec, "thl,hvl->thv", attended, weights.value_up)
            return project(spec, mesh, weights.output, values, all_reduce_dtype(spec, mesh)), cache

    def _queries_and_keys(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: LatentWeights,
        x: HiddenStates,
        rotation: Rotation,
    ) -> tuple[Heads, Heads]:
        ends = [self.query_rank, self.query_rank + self.latent_size]
        query_latent, latent, key = jnp.split(project(spec, mesh, weights.latents, x), ends, axis=1)
        if self.query_rank:
            x = unit_rms(spec, query_latent, LATENT_NORM_EPSILON) * weights.query_norm
        plain, rotated = jnp.split(project(spec, mesh, weights.query, x), [self.plain_size], axis=2)
        absorbed = matmul_by_head(spec, "thp,hpl->thl", plain, weights.key_up)
        queries = jnp.concatenate([absorbed, self._rotate(rotated, rotation)], axis=2)

        latent = unit_rms(spec, latent, LATENT_NORM_EPSILON) * weights.latent_norm
        keys = jnp.concatenate([latent[:, None], self._rotate(key[:, None], rotation)], axis=2)
        # Each device caches the one KV head for its own query heads.
        keys = keys.repeat(head_layout(self.heads, mesh.shape).kv.size, axis=1)
        return queries.astype(spec.dtype), keys.astype(spec.dtype)

    def _rotate(self, x: Heads, rotation: Rotation) -> Heads:
        if self.adjacent_pairs:  # Queries and keys are reordered alike, which changes no score.
            x = jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1)
        return rotate(x, rotation)
