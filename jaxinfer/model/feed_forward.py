"""The gated feed-forward block, dense or as a mixture of experts."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxinfer.model.linear import PackedWeight, all_reduce, project
from jaxinfer.model.primitives import all_reduce_dtype, transfer_dtype
from jaxinfer.model.sharding import partition
from jaxinfer.model.spec import ModelSpec, Routing
from jaxinfer.model.weights import FeedForward, Linear
from pallas_kernels import cut_into_tiles

Tokens = Float[Array, "tokens width"]

_ACTIVATIONS = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}
MIN_TILE_ROWS, MAX_TILE_ROWS = 8, 256
FLOAT16_ROOM = 2.0**15


def feed_forward(
    spec: ModelSpec, weights: FeedForward, x: Tokens, result_dtype: str = "float32"
) -> Tokens:
    gate_up = project(weights.gate_up, x, transfer_dtype(spec))
    activate = _ACTIVATIONS[spec.activation]
    hidden = activate(gate_up[:, 0]) * gate_up[:, 1]  # type: ignore[operator]
    if spec.dtype != "float16":
        return project(weights.down, hidden, result_dtype)
    # No norm bounds this product, and in real models it passes float16's largest number.
    excess = jnp.maximum(jnp.abs(hidden).max(axis=1, keepdims=True) / FLOAT16_ROOM, 1)
    fed = project(dataclasses.replace(weights.down, bias=None), hidden / excess) * excess
    return fed if weights.down.bias is None else fed + weights.down.bias


def mixture_of_experts(
    spec: ModelSpec, routing: Routing, mesh: Mesh, weights: FeedForward, x: Tokens
) -> Tokens:
    assert weights.router is not None
    with jax.named_scope("router"):
        shares, experts = lax.top_k(jax.nn.softmax(project(weights.router, x)), routing.chosen)
        if routing.renormalize:
            shares /= shares.sum(axis=1, keepdims=True)

    @jax.named_scope("experts")
    def mix(gate_up: Array, down: Array, x: Array, experts: Array, shares: Array) -> Array:
        outputs = _run_chosen(spec, routing.experts, gate_up, down, x, experts)
        return (outputs * shares[..., None]).sum(axis=1)

    arrays = weights.gate_up.weight, weights.down.weight, x, experts, shares
    if mesh.size == 1:  # the NNX module's arrays may be on any mesh of its user's
        return mix(*arrays)
    # Each device has a slice of every expert, so one sum after the loop joins them all.
    whole = partition()
    axes = ("experts", "width", "gate_up", "hidden"), ("experts", "hidden")
    sliced = [
        partition("shares") if isinstance(weight, PackedWeight) else partition(*own)
        for weight, own in zip(arrays, axes, strict=False)
    ]
    return jax.shard_map(
        lambda *local: all_reduce(mix(*local), all_reduce_dtype(spec, mesh)),
        mesh=mesh,
        in_specs=(*sliced, whole, whole, whole),
        out_specs=whole,
        check_vma=False,
    )(*arrays)


def _run_chosen(
    spec: ModelSpec, count: int, gate_up: Array, down: Array, x: Tokens, experts: Array
) -> Float[Array, "tokens chosen width"]:
    """Sorts the (token, expert) pairs by expert, and runs them a tile at a time."""
    pairs = experts.size
    rows = min(len(x), max(MIN_TILE_ROWS, min(pairs // count, MAX_TILE_ROWS)))
    order = jnp.argsort(experts.ravel())
    sizes = jnp.bincount(experts.ravel(), length=count)
    starts = jnp.cumsum(sizes) - sizes
    tiles = cut_into_tiles(sizes, rows, pairs)
    inputs = jnp.pad(x[order // experts.shape[1]], ((0, rows), (0, 0)))

    def run_tile(tile: Array, outputs: Array) -> Array:
        expert = tiles.sequence[tile]
        start = starts[expert] + tiles.offset[tile]

        def run() -> Array:
            own = FeedForward(Linear(gate_up[expert]), Linear(down[expert]))
            result = feed_forward(spec, own, lax.dynamic_slice_in_dim(inputs, start, rows))
            # What spills past the expert's last pair is overwritten by the tiles that follow.
            return lax.dynamic_update_slice_in_dim(outputs, result, start, 0)

        return lax.cond(tile < tiles.used, run, lambda: outputs)

    # A fixed trip count, because gradients cannot flow through a loop of unknown length.
    # Every row is overwritten. Starting from zeros, XLA would make all layers' buffers up front.
    outputs = lax.fori_loop(0, min(pairs, len(tiles.sequence)), run_tile, inputs)
    return outputs[jnp.argsort(order)].reshape(*experts.shape, -1)
