"""The stepwise form as a Mosaic GPU kernel, which reads and writes each state once.

The columns of a state never mix. So a thread block takes 64 columns of one head of one row, and
keeps them in registers while it walks along the row's tokens. It needs no shared memory, and has
the same form on every GPU.

No product feeds a plain addition, so the compilers cannot round differently in two steps' kernels.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gated_delta.inputs import DeltaInputs, Rows
from pallas_kernels.gated_delta.pool import NO_STATE
from pallas_kernels.gated_delta.sizes import BLOCK_COLUMNS, SLAB_KEYS
from pallas_kernels.gpu import fma
from pallas_kernels.gpu.copies import store_unoptimized
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.layouts import Ref, broadcast_rows
from pallas_kernels.options import Backend

# A thread has four adjacent columns of one key in each slab. A warp has all of the keys of its 16
# columns, so a sum over the keys needs only shuffles.
STATE_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((SLAB_KEYS, BLOCK_COLUMNS), (16,), (4,))),
    warp_dims=(-3,),
    lane_dims=(-4, -2),
    vector_dim=-1,
)
KEY_LAYOUT = STATE_LAYOUT.reduce(1)
VALUE_LAYOUT = STATE_LAYOUT.reduce(0)


class Update(NamedTuple):
    """What one token does to a thread block's part of a state."""

    key: Array
    value: Array
    log_decay: Array
    beta: Array


def advance_rows(
    inputs: DeltaInputs, pool: Array, rows: Rows, destinations: Array, backend: Backend
) -> tuple[Array, Array]:
    """Return the output of [tokens] inputs, and the pool. Each token has a destination."""
    _, value_heads, value_size = inputs.values.shape
    pool_ref = jax.new_ref(pool)
    output = launch(
        _kernel,
        (inputs, rows, destinations, pool_ref),
        interpret=backend == "interpret",
        out_type=jax.ShapeDtypeStruct(inputs.values.shape, jnp.float32),
        grid=(len(rows.lengths), value_heads, value_size // BLOCK_COLUMNS),
        grid_names=("row", "head", "columns"),
        kernel_name="gated_delta",
        # No thread reads what another writes, so the warps need not wait for each other.
        compiler_params=plgpu.CompilerParams(
            reduction_scratch_bytes=0, unsafe_no_auto_barriers=True
        ),
    )
    return output, jax.freeze(pool_ref)


def _kernel(inputs: DeltaInputs, rows: Rows, destinations: Ref, pool: Ref, output: Ref) -> None:
    row = lax.axis_index("row")
    head = lax.axis_index("head")
    columns = pl.ds(lax.axis_index("columns") * BLOCK_COLUMNS, BLOCK_COLUMNS)
    key_head = lax.div(head, inputs.values.shape[1] // inputs.keys.shape[1])
    start = rows.starts[row]
    end = start + rows.lengths[row]
    source = rows.sources[row]

    def load_update(token: Array) -> Update:
        return Update(
            key=_load(inputs.keys.at[token, key_head], KEY_LAYOUT),
            value=_load(inputs.values.at[token, head, columns], VALUE_LAYOUT),
            log_decay=inputs.log_decay[token, head],
            beta=inputs.beta[token, head],
        )

    def advance_token(token: Array, carry: tuple[Array, Update]) -> tuple[Array, Update]:
        state, update = carry
        # These loads are in flight while the thread computes.
        query = _load(inputs.queries.at[token, key_head], KEY_LAYOUT)
        destination = destinations[token]
        next_update = load_update(jnp.minimum(token + 1, end - 1))
        state = _apply(update, state)
        store_unoptimized(output.at[token, head, columns], _recall(state, query))

        @pl.when(destination != NO_STATE)
        def store_state() -> None:
            store_unoptimized(pool.at[destination, head, :, columns], state)

        return state, next_update

    @pl.when(start < end)
    def advance_row() -> None:
        state = lax.cond(
            source == NO_STATE,
            lambda: _zeros((pool.shape[2], BLOCK_COLUMNS)),
            lambda: _load(pool.at[source, head, :, columns], STATE_LAYOUT),
        )
        lax.fori_loop(start, end, advance_token, (state, load_update(start)))


def _apply(update: Update, state: Array) -> Array:
    state *= jnp.exp(update.log_decay)
    delta = update.beta * (update.value - _recall(state, update.key))
    deltas = lax.broadcast_in_dim(delta, state.shape, [1])
    return fma.multiply_add(broadcast_rows(update.key, state), deltas, state, STATE_LAYOUT)


def _recall(state: Array, key: Array) -> Array:
    """Return `state^T key`. Each thread adds up its own slabs, and then the threads' are added."""
    keys = plgpu.layout_cast(broadcast_rows(key, state), STATE_LAYOUT)
    acc = _zeros((SLAB_KEYS, BLOCK_COLUMNS))
    for first in range(0, len(state), SLAB_KEYS):
        slab = slice(first, first + SLAB_KEYS)
        acc = fma.multiply_add(state[slab], keys[slab], acc, STATE_LAYOUT)
    return acc.sum(axis=0)


def _load(ref: Ref, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _zeros(shape: tuple[int, int]) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), STATE_LAYOUT)
