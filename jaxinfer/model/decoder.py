"""Tokens to hidden states, and hidden states to logits."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.model.feed_forward import Tokens, feed_forward, mixture_of_experts
from jaxinfer.model.linear import PackedWeight, project
from jaxinfer.model.primitives import (
    Rotation,
    all_reduce_dtype,
    contract,
    rms_norm,
    rotate,
    rotation_at,
)
from jaxinfer.model.sharding import MODEL_AXIS, head_layout
from jaxinfer.model.spec import LayerSpec, ModelSpec
from jaxinfer.model.weights import Attention, Layer, Weights
from pallas_kernels import AttentionOptions

Heads = Float[Array, "tokens heads size"]
Cache = Any


class Context(Protocol):
    """A pytree that knows which tokens see which, and how a layer's cache is kept."""

    def attend(
        self, cache: Cache, queries: Heads, keys: Heads, values: Heads, options: AttentionOptions
    ) -> tuple[Heads, Cache]: ...


def forward(
    spec: ModelSpec,
    mesh: Mesh,
    weights: Weights,
    tokens: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
    contexts: Mapping[int | None, Context],
    caches: tuple[Cache, ...],
    watch: Callable[[Tokens], object] = lambda _: None,
    *,
    extended_rope: Bool[Array, " tokens"] | bool,
) -> tuple[Tokens, tuple[Cache, ...]]:
    """Takes a context for each window and a cache for each layer, whose output `watch` gets."""
    scale = jnp.asarray(spec.embedding_scale, spec.dtype)  # rounded, as it was in training
    with jax.named_scope("embedding"):
        x = weights.embedding[tokens].astype(jnp.float32) * scale
    ropes = dict.fromkeys(layer.rope for layer in spec.layers)
    rotations = {rope: rotation_at(rope, positions, extended_rope) for rope in ropes}
    updated = []
    for layer, layer_weights, cache in zip(spec.layers, weights.layers, caches, strict=True):
        rotation, context = rotations[layer.rope], contexts[layer.window]
        x, cache = _layer(spec, layer, mesh, layer_weights, x, rotation, context, cache)
        updated.append(cache)
        watch(x)
    return rms_norm(spec, weights.final_norm, x), tuple(updated)


def head_of(weights: Weights) -> Float[Array, "vocab width"]:
    return weights.embedding if weights.head is None else weights.head


@jax.named_scope("lm_head")
def logits(spec: ModelSpec, head: Array, hidden: Tokens) -> Float[Array, "tokens vocab"]:
    packed = isinstance(head, PackedWeight)
    scores = head.multiply(hidden) if packed else contract(hidden, head, (1,), (1,))  # type: ignore[attr-defined]
    scores = scores[:, : spec.vocab_size]
    return scores if spec.logit_cap is None else spec.logit_cap * jnp.tanh(scores / spec.logit_cap)


@partial(jax.jit, static_argnums=(0, 1, 2))  # so that equal layers are traced once
def _layer(
    spec: ModelSpec,
    layer: LayerSpec,
    mesh: Mesh,
    weights: Layer,
    x: Tokens,
    rotation: Rotation,
    context: Context,
    cache: Cache,
) -> tuple[Tokens, Cache]:
    normed = rms_norm(spec, weights.attention_norm, x)
    heads = _queries_keys_values(spec, mesh, weights.attention, normed, rotation)
    options = AttentionOptions(spec.score_scale, layer.window, spec.score_cap)
    with jax.named_scope("attention"):
        attended, cache = context.attend(cache, *heads, options)
    with jax.named_scope("output_projection"):
        projected = project(weights.attention.output, attended, all_reduce_dtype(spec, mesh))
    x += rms_norm(spec, weights.attention_output_norm, projected)

    normed = rms_norm(spec, weights.feed_forward_norm, x)
    with jax.named_scope("mlp"):
        if layer.routing is None:
            fed = feed_forward(spec, weights.feed_forward, normed, all_reduce_dtype(spec, mesh))
        else:
            fed = mixture_of_experts(spec, layer.routing, mesh, weights.feed_forward, normed)
    return x + rms_norm(spec, weights.feed_forward_output_norm, fed), cache


def _queries_keys_values(
    spec: ModelSpec, mesh: Mesh, weights: Attention, x: Tokens, rotation: Rotation
) -> tuple[Heads, Heads, Heads]:
    layout = head_layout(spec, mesh.shape[MODEL_AXIS])
    devices, query_heads = layout.queries.shape
    # Each device's queries, keys and values lie together, so that none of this communicates.
    with jax.named_scope("qkv"):
        fused = project(weights.qkv, x).reshape(len(x), devices, -1, spec.head_size)
    parts = jnp.split(fused, [query_heads, query_heads + layout.kv.shape[1]], axis=2)
    queries, keys, values = (part.reshape(len(x), -1, spec.head_size) for part in parts)
    queries = rotate(rms_norm(spec, weights.query_norm, queries), rotation)
    keys = rotate(rms_norm(spec, weights.key_norm, keys), rotation)
    return queries.astype(spec.dtype), keys.astype(spec.dtype), values.astype(spec.dtype)
