"""The chunked form in plain XLA, for the ragged rows of a step and for whole sequences."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.gated_delta.chunks import Chunk, apply_chunk, prepare_chunks
from pallas_kernels.gated_delta.inputs import DeltaInputs, Rows
from pallas_kernels.gated_delta.pool import NO_STATE, read_states, write_states
from pallas_kernels.gpu.architecture import for_cpu
from pallas_kernels.utils import cdiv

CPU_CHUNK_SIZE = 32
GPU_CHUNK_SIZE = 64
# A GPU solves this many chunks at once, to fill its multiprocessors. A CPU's cache holds only one.
GPU_GROUP_CHUNKS = 16


def advance_rows(
    inputs: DeltaInputs, pool: Array, rows: Rows, destinations: Array, output: Array
) -> tuple[Array, Array]:
    """Write the rows' tokens into `output`, and each row's last state to its destination.

    The rows' chunks run one after another, so only one state is ever outside the pool. No chunk
    holds tokens of two rows, which keeps a NaN within its own.
    """
    num_tokens = len(output)
    chunk_size = _choose_chunk_size(num_tokens)
    group_chunks = 1 if for_cpu() else min(GPU_GROUP_CHUNKS, cdiv(num_tokens, chunk_size))
    row_chunks = cdiv(rows.lengths, chunk_size)
    chunk_ends = jnp.cumsum(row_chunks)

    def continue_row(
        carry: tuple[Array, Array], step: tuple[Chunk, Array, Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        pool, state = carry
        chunk, is_first, source, destination = step
        state = jnp.where(is_first, read_states(pool, source), state)
        state, chunk_output = apply_chunk(state, chunk)
        return (write_states(pool, destination, state), state), chunk_output

    def advance_group(group: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        output, pool, state = carry
        chunk_ids = group * group_chunks + jnp.arange(group_chunks)
        # Chunks beyond the last one fall to the last row, past its end.
        row = jnp.searchsorted(chunk_ends[:-1], chunk_ids, side="right", method="compare_all")
        chunk_in_row = chunk_ids - (chunk_ends - row_chunks)[row]
        offsets = chunk_in_row[:, None] * chunk_size + jnp.arange(chunk_size)
        is_live = offsets < rows.lengths[row, None]
        tokens = jnp.where(is_live, rows.starts[row, None] + offsets, num_tokens)
        chunks = prepare_chunks(
            jax.tree.map(lambda x: x.at[tokens].get(mode="fill", fill_value=0), inputs)
        )
        slots = jnp.where(chunk_in_row == row_chunks[row] - 1, destinations[row], NO_STATE)
        steps = chunks, chunk_in_row == 0, rows.sources[row], slots
        (pool, state), outputs = lax.scan(continue_row, (pool, state), steps)
        return output.at[tokens].set(outputs, mode="drop"), pool, state

    num_groups = cdiv(chunk_ends[-1], group_chunks)
    carry = output, pool, jnp.zeros_like(pool, shape=pool.shape[1:])
    output, pool, _ = lax.fori_loop(0, num_groups, advance_group, carry)
    return output, pool


def run_sequences(inputs: DeltaInputs) -> Array:
    """Return the output of [batch, length] inputs, from states of zeros."""
    batch, length, value_heads, value_size = inputs.values.shape
    chunk_size = _choose_chunk_size(length)

    def cut_into_chunks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % chunk_size)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, -1, chunk_size, *x.shape[2:]).swapaxes(0, 1)

    # The backward pass solves each chunk again, so that only the states between chunks are kept.
    @jax.checkpoint
    def advance(state: Array, chunk_inputs: DeltaInputs) -> tuple[Array, Array]:
        return apply_chunk(state, prepare_chunks(chunk_inputs))

    state_shape = batch, value_heads, inputs.keys.shape[-1], value_size
    zeros = jnp.zeros_like(inputs.values, shape=state_shape)
    _, outputs = lax.scan(advance, zeros, jax.tree.map(cut_into_chunks, inputs))
    return outputs.swapaxes(0, 1).reshape(batch, -1, value_heads, value_size)[:, :length]


def _choose_chunk_size(num_tokens: int) -> int:
    return min(num_tokens, CPU_CHUNK_SIZE if for_cpu() else GPU_CHUNK_SIZE)
