"""The published patterns. Budgets are data, so that every head and layer shares one program."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfer.sampling.cutoff import cutoff, smallest
from jaxinfer.sparse.head import Head, Selection
from pallas_kernels import BLOCK, MASKED, LineMasses, for_cpu

# MInference's constants.
FORCED_COLUMNS, FORCED_OFFSETS = 30, 100
MIN_VERTICAL, MIN_SLASH = 30, 50
XATTENTION_BLOCK = 128

# XAttention's estimate takes the keys this many at a time, which bounds its scores' memory.
CPU_CHUNK, GPU_CHUNK = 2048, 16384


def vertical_slash(
    head: Head, masses: LineMasses, vertical: Array, slash: Array, max_vertical: int
) -> Selection:
    """The columns and diagonals that the last queries attend most."""
    is_column, is_offset = strongest_lines(masses, head.end, vertical, slash)
    ranks = jnp.arange(1, min(max(max_vertical, MIN_VERTICAL), len(is_column)) + 1)
    # Unrolled, the search is one launch on a GPU. If too few are marked, it ends past the last key.
    method = "scan" if for_cpu() else "scan_unrolled"
    columns = jnp.searchsorted(jnp.cumsum(is_column), ranks, method=method)
    # A diagonal crosses two key blocks for each query block, unless it lies along their edges.
    offsets = is_offset.reshape(-1, BLOCK)
    by_distance = offsets.any(axis=1) | jnp.pad(offsets[:-1, 1:].any(axis=1), (1, 0))
    distances = jnp.clip(head.query_blocks - head.key_blocks, 0, len(offsets) - 1)
    return Selection(by_distance[distances], columns)


def strongest_lines(
    masses: LineMasses, end: Array, vertical: Array, slash: Array
) -> Bool[Array, "2 keys"]:
    """Marks the columns, and the diagonals by their offset before the query."""
    place = jnp.arange(len(masses.columns))
    forced = jnp.array([[FORCED_COLUMNS], [FORCED_OFFSETS]])
    gaps = jnp.where(place < forced, 0, 1 / jnp.stack(masses))
    budgets = jnp.stack([jnp.maximum(vertical, MIN_VERTICAL), jnp.maximum(slash, MIN_SLASH)])
    return smallest(jnp.where(place < end, gaps, jnp.inf), jnp.minimum(budgets, end))


def a_shape(head: Head, sinks: Array, local: Array) -> Selection:
    """The blocks that hold the first keys, or any query's nearest ones."""
    least_distance = (head.query_blocks - head.key_blocks - 1) * BLOCK + 1
    return Selection((head.key_blocks * BLOCK < sinks) | (least_distance < local))


def block_sparse(head: Head, blocks: Array) -> Selection:
    """The key blocks whose mean scores highest against the query block's mean."""

    def means(rows: Array) -> Array:
        return rows.astype(jnp.float32).reshape(-1, BLOCK, rows.shape[1]).mean(axis=1)

    scores = head.scores(means(head.queries), means(head.keys))
    first_queries, first_keys = BLOCK * head.query_blocks[:, 0], BLOCK * head.key_blocks
    seen = head.sees(first_queries, first_keys) | head.sees(first_queries, first_keys + BLOCK - 1)
    scores = jnp.where(seen, scores, -jnp.inf)
    return Selection(smallest(scores.max(axis=1, keepdims=True) - scores, blocks))


def xattention(head: Head, threshold: float, stride: int) -> Selection:
    """The fewest blocks of 128 that hold `threshold` of the mass, estimated along antidiagonals."""
    mass = _antidiagonal_masses(head, stride)
    block = jnp.arange(mass.shape[1])
    own = head.start // XATTENTION_BLOCK + jnp.arange(len(mass))[:, None]
    forced = (block == 0) | (block == own)
    gaps = jnp.where(forced, 0, 1 / mass)
    wanted = mass.sum(axis=1) * threshold if threshold < 1 else jnp.float32(jnp.inf)
    chosen = gaps <= cutoff(gaps, mass, wanted)
    split = XATTENTION_BLOCK // BLOCK
    return Selection(chosen.repeat(split, axis=0).repeat(split, axis=1))


def _antidiagonal_masses(head: Head, stride: int) -> Float[Array, "query_blocks key_blocks"]:
    size, cells = head.queries.shape[1], XATTENTION_BLOCK // stride
    queries = (head.queries / stride).reshape(-1, stride, size)[:, ::-1].reshape(-1, stride * size)
    positions = head.start + stride * jnp.arange(len(queries))
    chunk_keys = math.gcd(CPU_CHUNK if for_cpu() else GPU_CHUNK, len(head.keys))
    # A GPU would wait for the host at each turn of a loop whose length is data. There the loop
    # takes all of the step's context bucket.
    num_keys = head.end if for_cpu() else len(head.keys)

    def add_blocks(chunk: Array, log_masses: Array) -> Array:
        first = chunk * chunk_keys
        strided = lax.dynamic_slice_in_dim(head.keys, first, chunk_keys).reshape(-1, stride * size)
        seen = head.sees(positions, first + stride * jnp.arange(len(strided)))
        scores = jnp.where(seen, head.scores(queries, strided), MASKED)
        found = jax.nn.logsumexp(scores.reshape(len(queries), -1, cells), axis=2)
        return lax.dynamic_update_slice_in_dim(log_masses, found, first // XATTENTION_BLOCK, 1)

    empty = jnp.full((len(queries), len(head.keys) // XATTENTION_BLOCK), MASKED)
    log_masses = lax.fori_loop(0, (num_keys - 1) // chunk_keys + 1, add_blocks, empty)
    masses = jax.nn.softmax(log_masses, axis=1)
    masses = jnp.where((positions < head.end)[:, None], masses, 0)
    return masses.reshape(-1, cells, masses.shape[1]).sum(axis=1)
