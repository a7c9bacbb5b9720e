"""The arithmetic of the chunked form, which turns a chunk of tokens into a few matmuls.

Token i adds `k_i d_i^T` to the state, where its delta `d_i` depends on the chunk's earlier deltas.
That is a triangular system, and it can be solved before the chunk's first state S is known: the
deltas are `U - W S`. This is the WY representation of "Gated Delta Networks" (Yang et al., 2024).
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.gated_delta.inputs import DeltaInputs

_matmul = functools.partial(jnp.matmul, precision="highest")


class Chunk(NamedTuple):
    """All that a chunk's tokens determine without a state. The axes follow [..., value_heads]."""

    u: Array  # [tokens, value_size], the deltas from a state of zeros
    w: Array  # [tokens, key_size], what the first state takes from the deltas
    queries: Array  # [tokens, key_size], decayed from the chunk's start
    keys: Array  # [key_size, tokens], decayed to the chunk's end
    scores: Array  # [tokens, tokens], the weight of each delta in each output
    decay: Array  # [1, 1], over the whole chunk


def prepare_chunks(inputs: DeltaInputs) -> Chunk:
    """Solve chunks with the leading axes [..., tokens]. A token of zeros changes no state."""
    queries, keys, values = (x.swapaxes(-2, -3) for x in inputs[:3])
    log_decay, beta = (x.swapaxes(-1, -2)[..., None] for x in inputs[3:])
    per_value_head = functools.partial(
        jnp.repeat, repeats=values.shape[-3] // keys.shape[-3], axis=-3
    )
    decay_between = _pairwise_decay(log_decay)
    decay_from_start = jnp.exp(log_decay[..., :1, :]) * decay_between[..., :, :1]
    overlaps = per_value_head(_matmul(keys, keys.mT)) * decay_between
    solver = _invert_unit_lower(beta * overlaps) * beta.mT
    return Chunk(
        u=_matmul(solver, values),
        w=_matmul(solver * decay_from_start.mT, per_value_head(keys)),
        queries=per_value_head(queries) * decay_from_start,
        keys=per_value_head(keys.mT) * decay_between[..., -1:, :],
        scores=per_value_head(_matmul(queries, keys.mT)) * decay_between,
        decay=decay_from_start[..., -1:, :],
    )


def apply_chunk(state: Array, chunk: Chunk) -> tuple[Array, Array]:
    """Return the state after a chunk, and its [..., tokens, value_heads, value_size] output."""
    deltas = chunk.u - _matmul(chunk.w, state)
    output = _matmul(chunk.queries, state) + _matmul(chunk.scores, deltas)
    return chunk.decay * state + _matmul(chunk.keys, deltas), output.swapaxes(-2, -3)


def _pairwise_decay(log_decay: Array) -> Array:
    """Return the decay from token j to token i at [i, j], or 0 if j is later, from [tokens, 1].

    Each pair has a sum of its own. In a difference of two running sums, a few strong decays would
    leave no digits for the weak ones after them.
    """
    size = log_decay.shape[-2]
    terms = jnp.where(jnp.tri(size, k=-1, dtype=bool), log_decay, 0)
    return jnp.tril(jnp.exp(_matmul(jnp.tri(size, dtype=terms.dtype), terms)))


def _invert_unit_lower(matrix: Array) -> Array:
    """Invert the identity plus the part of `matrix` below its diagonal.

    Each round joins pairs of inverted blocks on the diagonal. A power series would take as many
    matmuls, but where keys repeat its terms reach 1e18 before they cancel.
    """
    size = matrix.shape[-1]
    index = jnp.arange(size)

    def between_blocks(block_size: int) -> Array:
        block = index // block_size
        return jnp.where((block[:, None] == block + 1) & (block % 2 == 0), matrix, 0)

    inverse = jnp.eye(size, dtype=matrix.dtype) - between_blocks(1)
    for level in range(1, (size - 1).bit_length()):
        inverse -= _matmul(_matmul(inverse, between_blocks(2**level)), inverse)
    return inverse
