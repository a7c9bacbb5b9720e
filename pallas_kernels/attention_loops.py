"""Attention's two matmuls for a few query rows on a CPU, as loops that read the pages in place.

For XLA's matmul library, each block of keys and values would be copied out of the pool in float32.
Both loops are fast only if compiled with `REORDERED_SUMS`.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.cpu import sums_in_one_loop

MAX_ROWS = 8
# LLVM unrolls a sum of so many values, and then vectorizes the loop over their columns.
UNROLLED_KEYS = 16


def score_keys(queries: Array, keys: Array) -> Array:
    """Multiply [..., rows, size] queries with [..., keys, size] keys."""
    # The barriers keep XLA from computing the small operand again for every key or column.
    queries = lax.optimization_barrier(queries.astype(jnp.float32))
    keys = keys.astype(jnp.float32)
    products = [keys * query[..., None, :] for query in jnp.unstack(queries, axis=-2)]
    return jnp.stack(sums_in_one_loop(products, axis=-1), axis=-2)


def weigh_values(probs: Array, values: Array, written: Array) -> Array:
    """Multiply [..., rows, keys] probabilities with those [..., keys, size] values in use."""
    *batch, num_keys, size = values.shape
    by_run = (*batch, -1, math.gcd(num_keys, UNROLLED_KEYS))
    written = jnp.broadcast_to(written, values.shape[:-1])
    probs, written = lax.optimization_barrier((probs, written))
    values = values.reshape(*by_run, size).astype(jnp.float32)
    values = jnp.where(written.reshape(*by_run, 1), values, 0)
    products = [values * row.reshape(*by_run, 1) for row in jnp.unstack(probs, axis=-2)]
    of_rows = [sum(jnp.unstack(runs, axis=-2)) for runs in sums_in_one_loop(products, axis=-2)]
    return jnp.stack(of_rows, axis=-2)
