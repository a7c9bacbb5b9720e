"""MInference's vertical-slash, A-shape, tri-shape and block-sparse patterns, and XAttention.

Budgets are arrays and not static arguments, so that every head and layer shares one program.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfer.sampling.cutoff import cutoff, smallest
from jaxinfer.sparse.head import Head, Selection
from pallas_kernels import BLOCK, MASKED, LineMasses, for_cpu

# As in MInference, vertical-slash always selects the first columns and the nearest diagonals, and
# raises a smaller budget to these minimums.
FORCED_COLUMNS = 30
FORCED_OFFSETS = 100
MIN_VERTICAL = 30
MIN_SLASH = 50

XATTENTION_BLOCK = 128
# XAttention's estimate takes the keys this many at a time, which bounds its scores' memory.
CPU_CHUNK = 2048
GPU_CHUNK = 16384


def vertical_slash(
    head: Head, masses: LineMasses, vertical: Array, slash: Array, max_vertical: int
) -> Selection:
    """Selects the `vertical` columns and `slash` diagonals that the last queries attend most.

    `max_vertical` is the largest budget of any head, and sets the static number of columns.
    """
    is_column, is_offset = strongest_lines(masses, head.end, vertical, slash)
    max_columns = min(max(max_vertical, MIN_VERTICAL), len(is_column))
    ranks = jnp.arange(1, max_columns + 1)
    # This finds the position of each marked column, and ends past the last key if too few are
    # marked. Unrolled, the search is one launch on a GPU.
    method = "scan" if for_cpu() else "scan_unrolled"
    columns = jnp.searchsorted(jnp.cumsum(is_column), ranks, method=method)
    # A diagonal crosses two key blocks for each query block, unless it lies along their edges.
    offsets = is_offset.reshape(-1, BLOCK)
    in_nearer_block = offsets.any(axis=1)
    in_farther_block = jnp.pad(offsets[:-1, 1:].any(axis=1), (1, 0))
    by_distance = in_nearer_block | in_farther_block
    distances = jnp.clip(head.query_blocks - head.key_blocks, 0, len(offsets) - 1)
    return Selection(by_distance[distances], columns)


def strongest_lines(
    masses: LineMasses, end: Array, vertical: Array, slash: Array
) -> Bool[Array, "2 keys"]:
    """Returns two masks: of columns by their position, and of diagonals by their offset."""
    line = jnp.arange(len(masses.columns))
    num_forced = jnp.array([[FORCED_COLUMNS], [FORCED_OFFSETS]])
    # `smallest` ranks by gaps, so the largest mass must have the least, and a forced line none.
    gaps = jnp.where(line < num_forced, 0, 1 / jnp.stack(masses))
    budgets = jnp.stack([jnp.maximum(vertical, MIN_VERTICAL), jnp.maximum(slash, MIN_SLASH)])
    return smallest(jnp.where(line < end, gaps, jnp.inf), jnp.minimum(budgets, end))


def a_shape(head: Head, sinks: Array, local: Array) -> Selection:
    """Selects the blocks that hold the first `sinks` keys, or any query's `local` nearest ones."""
    min_distance = (head.query_blocks - head.key_blocks - 1) * BLOCK + 1
    return Selection((head.key_blocks * BLOCK < sinks) | (min_distance < local))


def tri_shape(head: Head, sinks: int, local: int, last: int) -> Selection:
    """Selects the A-shape, and every key for the blocks that hold the prompt's `last` queries."""
    end = head.context_length
    is_dense = jnp.minimum((head.query_blocks + 1) * BLOCK, end) > end - last
    return Selection(a_shape(head, jnp.int32(sinks), jnp.int32(local)).blocks | is_dense)


def block_sparse(head: Head, num_blocks: Array) -> Selection:
    """Selects the key blocks whose mean scores highest against the query block's mean."""

    def block_means(rows: Array) -> Array:
        return rows.astype(jnp.float32).reshape(-1, BLOCK, rows.shape[1]).mean(axis=1)

    scores = head.scores(block_means(head.queries), block_means(head.keys))
    query_starts = BLOCK * head.query_blocks[:, 0]
    key_starts = BLOCK * head.key_blocks
    sees_first_key = head.sees(query_starts, key_starts)
    sees_last_key = head.sees(query_starts, key_starts + BLOCK - 1)
    scores = jnp.where(sees_first_key | sees_last_key, scores, -jnp.inf)
    return Selection(smallest(scores.max(axis=1, keepdims=True) - scores, num_blocks))


def xattention(head: Head, threshold: float, stride: int) -> Selection:
    """Selects the fewest blocks of 128 keys that hold `threshold` of the estimated mass."""
    mass = _antidiagonal_masses(head, stride)
    key_block = jnp.arange(mass.shape[1])
    query_block = head.start // XATTENTION_BLOCK + jnp.arange(len(mass))[:, None]
    is_forced = (key_block == 0) | (key_block == query_block)
    gaps = jnp.where(is_forced, 0, 1 / mass)
    target_mass = mass.sum(axis=1) * threshold if threshold < 1 else jnp.float32(jnp.inf)
    selected = gaps <= cutoff(gaps, mass, target_mass)
    repeats = XATTENTION_BLOCK // BLOCK
    return Selection(selected.repeat(repeats, axis=0).repeat(repeats, axis=1))


def _antidiagonal_masses(head: Head, stride: int) -> Float[Array, "query_blocks key_blocks"]:
    """Estimates the attention mass of each pair of XAttention's blocks.

    Each cell of `stride` queries by `stride` keys is scored by the mean along its antidiagonal.
    That is one dot product of the cell's concatenated keys with its queries in reverse order.
    """
    head_size = head.queries.shape[1]
    cells_per_block = XATTENTION_BLOCK // stride
    queries = (head.queries / stride).reshape(-1, stride, head_size)
    queries = queries[:, ::-1].reshape(-1, stride * head_size)
    positions = head.start + stride * jnp.arange(len(queries))
    chunk_size = math.gcd(CPU_CHUNK if for_cpu() else GPU_CHUNK, len(head.keys))
    # A GPU would wait for the host at each turn of a loop whose length is data. There the loop
    # takes all of the step's context bucket.
    num_keys = head.end if for_cpu() else len(head.keys)

    def add_chunk(chunk: Array, log_masses: Array) -> Array:
        start = chunk * chunk_size
        keys = lax.dynamic_slice_in_dim(head.keys, start, chunk_size)
        keys = keys.reshape(-1, stride * head_size)
        visible = head.sees(positions, start + stride * jnp.arange(len(keys)))
        scores = jnp.where(visible, head.scores(queries, keys), MASKED)
        by_block = jax.nn.logsumexp(scores.reshape(len(queries), -1, cells_per_block), axis=2)
        return lax.dynamic_update_slice_in_dim(log_masses, by_block, start // XATTENTION_BLOCK, 1)

    empty = jnp.full((len(queries), len(head.keys) // XATTENTION_BLOCK), MASKED)
    num_chunks = (num_keys - 1) // chunk_size + 1
    log_masses = lax.fori_loop(0, num_chunks, add_chunk, empty)
    masses = jax.nn.softmax(log_masses, axis=1)
    masses = jnp.where((positions < head.end)[:, None], masses, 0)
    return masses.reshape(-1, cells_per_block, masses.shape[1]).sum(axis=1)
