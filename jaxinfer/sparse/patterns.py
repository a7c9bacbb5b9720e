"""The published patterns. Budgets are data, so that every head and layer shares one program."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxinfer.sampling.cutoff import cutoff, smallest
from jaxinfer.sparse.head import Head, Selection
from pallas_kernels import BLOCK, MASKED, for_cpu

# MInference's constants.
LAST_QUERIES = 64
FORCED_COLUMNS, FORCED_OFFSETS = 30, 100
MIN_VERTICAL, MIN_SLASH = 30, 50
XATTENTION_BLOCK = 128

# Estimates take the keys this many at a time, so their work follows the live keys.
CPU_CHUNK, GPU_CHUNK = 2048, 16384

Carry = TypeVar("Carry")


def vertical_slash(head: Head, vertical: Array, slash: Array, max_vertical: int) -> Selection:
    """The columns and diagonals that the last queries attend most."""
    is_column, is_offset = strongest_lines(head, vertical, slash)
    ranks = jnp.arange(1, min(max(max_vertical, MIN_VERTICAL), len(head.keys)) + 1)
    columns = jnp.searchsorted(jnp.cumsum(is_column), ranks)  # past the last key, if too few
    # A diagonal crosses two key blocks for each query block, unless it lies along their edges.
    offsets = is_offset.reshape(-1, BLOCK)
    by_distance = offsets.any(axis=1) | jnp.pad(offsets[:-1, 1:].any(axis=1), (1, 0))
    distances = jnp.clip(head.query_blocks - head.key_blocks, 0, len(offsets) - 1)
    return Selection(by_distance[distances], columns)


def strongest_lines(head: Head, vertical: Array, slash: Array) -> Bool[Array, "2 keys"]:
    """Marks the columns, and the diagonals by their offset before the query."""
    place, forced = jnp.arange(len(head.keys)), jnp.array([[FORCED_COLUMNS], [FORCED_OFFSETS]])
    gaps = jnp.where(place < forced, 0, 1 / jnp.stack(_line_masses(head)))
    budgets = jnp.stack([jnp.maximum(vertical, MIN_VERTICAL), jnp.maximum(slash, MIN_SLASH)])
    return smallest(jnp.where(place < head.end, gaps, jnp.inf), jnp.minimum(budgets, head.end))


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


def _line_masses(head: Head) -> tuple[Float[Array, " keys"], Float[Array, " keys"]]:
    """The last queries' attention, summed along each column and each diagonal."""
    positions = head.end - 1 - jnp.arange(LAST_QUERIES)  # backwards, which the skew below needs
    real = (positions >= head.start)[:, None]
    queries = head.queries[jnp.maximum(positions - head.start, 0)]

    def masked(first: Array, keys: Array) -> Array:
        seen = real & head.sees(positions, first + jnp.arange(len(keys)))
        return jnp.where(seen, head.scores(queries, keys), MASKED)

    def add_total(log_total: Array, first: Array, keys: Array) -> Array:
        return jnp.logaddexp(log_total, jax.nn.logsumexp(masked(first, keys), axis=1))

    log_total = _over_keys(head, add_total, jnp.full(LAST_QUERIES, MASKED))

    def add_lines(sums: tuple[Array, Array], first: Array, keys: Array) -> tuple[Array, Array]:
        weights = jnp.where(real, jnp.exp(masked(first, keys) - log_total[:, None]), 0)
        # Rereading padded rows as one shorter shifts row r by r, and makes diagonals columns.
        padded = jnp.pad(weights, ((0, 0), (0, LAST_QUERIES))).ravel()
        skewed = padded[:-LAST_QUERIES].reshape(LAST_QUERIES, -1)
        return _add_at(sums[0], weights.sum(0), first), _add_at(sums[1], skewed.sum(0), first)

    count = len(head.keys)
    by_column, by_diagonal = _over_keys(
        head, add_lines, (jnp.zeros(count), jnp.zeros(count + LAST_QUERIES))
    )
    # Diagonal d passes through key d of the last query.
    return by_column, by_diagonal[jnp.maximum(head.end - 1 - jnp.arange(count), 0)]


def _antidiagonal_masses(head: Head, stride: int) -> Float[Array, "query_blocks key_blocks"]:
    size, cells = head.queries.shape[1], XATTENTION_BLOCK // stride
    queries = (head.queries / stride).reshape(-1, stride, size)[:, ::-1].reshape(-1, stride * size)
    positions = head.start + stride * jnp.arange(len(queries))

    def add_blocks(log_masses: Array, first: Array, keys: Array) -> Array:
        strided = keys.reshape(-1, stride * size)
        seen = head.sees(positions, first + stride * jnp.arange(len(strided)))
        scores = jnp.where(seen, head.scores(queries, strided), MASKED)
        found = jax.nn.logsumexp(scores.reshape(len(queries), -1, cells), axis=2)
        return lax.dynamic_update_slice_in_dim(log_masses, found, first // XATTENTION_BLOCK, 1)

    empty = jnp.full((len(queries), len(head.keys) // XATTENTION_BLOCK), MASKED)
    masses = jax.nn.softmax(_over_keys(head, add_blocks, empty), axis=1)
    masses = jnp.where((positions < head.end)[:, None], masses, 0)
    return masses.reshape(-1, cells, masses.shape[1]).sum(axis=1)


def _over_keys(head: Head, visit: Callable[[Carry, Array, Array], Carry], start: Carry) -> Carry:
    """Folds `visit(carry, first position, keys)` over the chunks that hold live keys."""
    size = math.gcd(CPU_CHUNK if for_cpu() else GPU_CHUNK, len(head.keys))

    def step(number: Array, carry: Carry) -> Carry:
        first = number * size
        return visit(carry, first, lax.dynamic_slice_in_dim(head.keys, first, size))

    return lax.fori_loop(0, -(-head.end // size), step, start)


def _add_at(sums: Array, more: Array, first: Array) -> Array:
    more += lax.dynamic_slice_in_dim(sums, first, len(more))
    return lax.dynamic_update_slice_in_dim(sums, more, first, 0)
