"""The published patterns. Budgets are data, so that every head and layer shares one program."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.sparse.head import Head, Selection
from pallas_kernels import BLOCK

# MInference's constants.
LAST_QUERIES = 64
FORCED_COLUMNS, FORCED_OFFSETS = 30, 100
MIN_VERTICAL, MIN_SLASH = 30, 50
XATTENTION_BLOCK = 128

# Estimates take the keys this many at a time, so their work follows the live keys.
CPU_CHUNK, GPU_CHUNK = 2048, 16384
HIDDEN = -1e30

Carry = TypeVar("Carry")


def vertical_slash(head: Head, vertical: Array, slash: Array, most: tuple[int, int]) -> Selection:
    """The columns and diagonals that the last queries attend most. `most` bounds the budgets."""
    columns, offsets = strongest_lines(head, vertical, slash, most)
    # A diagonal crosses two key blocks for each query block, unless it lies along their edges.
    count = len(head.key_blocks)
    crossed = jnp.where(offsets < 0, count, jnp.stack([offsets // BLOCK, -(-offsets // BLOCK)]))
    by_distance = jnp.zeros(count, bool).at[crossed].set(True, mode="drop")
    distances = jnp.clip(head.query_blocks - head.key_blocks, 0, count - 1)
    return Selection(by_distance[distances], columns)


def strongest_lines(
    head: Head, vertical: Array, slash: Array, most: tuple[int, int]
) -> tuple[Array, Array]:
    """The columns, and the diagonals as offsets before the query. Both are padded with -1."""

    def strongest(mass: Array, forced: int, budget: Array, most: int, least: int) -> Array:
        place = jnp.arange(len(mass))
        ranked = jnp.where(place >= head.end, -1, jnp.where(place < forced, jnp.inf, mass))
        _, best = lax.top_k(ranked, min(max(most, least), len(mass)))
        wanted = jnp.minimum(jnp.maximum(budget, least), head.end)
        return jnp.where(jnp.arange(len(best)) < wanted, best, -1)

    by_column, by_offset = _line_masses(head)
    return (
        strongest(by_column, FORCED_COLUMNS, vertical, most[0], MIN_VERTICAL),
        strongest(by_offset, FORCED_OFFSETS, slash, most[1], MIN_SLASH),
    )


def a_shape(head: Head, sinks: Array, local: Array) -> Selection:
    """The blocks that hold the first keys, or any query's nearest ones."""
    least_distance = (head.query_blocks - head.key_blocks - 1) * BLOCK + 1
    return Selection((head.key_blocks * BLOCK < sinks) | (least_distance < local))


def block_sparse(head: Head, blocks: Array, most: int) -> Selection:
    """The key blocks whose mean scores highest against the query block's mean."""

    def means(rows: Array) -> Array:
        return rows.astype(jnp.float32).reshape(-1, BLOCK, rows.shape[1]).mean(axis=1)

    scores = head.scores(means(head.queries), means(head.keys))
    first_queries, first_keys = BLOCK * head.query_blocks[:, 0], BLOCK * head.key_blocks
    seen = head.sees(first_queries, first_keys) | head.sees(first_queries, first_keys + BLOCK - 1)
    _, best = lax.top_k(jnp.where(seen, scores, -jnp.inf), min(most, scores.shape[1]))
    chosen = jnp.arange(best.shape[1]) < blocks
    rows = jnp.arange(len(scores))[:, None]
    return Selection(jnp.zeros(scores.shape, bool).at[rows, best].set(chosen))


def xattention(head: Head, threshold: float, stride: int) -> Selection:
    """The fewest blocks of 128 that hold `threshold` of the mass, estimated along antidiagonals."""
    mass = _antidiagonal_masses(head, stride)
    block = jnp.arange(mass.shape[1])
    own = head.start // XATTENTION_BLOCK + jnp.arange(len(mass))[:, None]
    forced = (block == 0) | (block == own)
    others = jnp.where(forced, 0, mass)
    descending = -jnp.sort(-others, axis=1)
    # Summing what would be left out keeps a threshold of 1 exact.
    rest = lax.cumsum(descending, axis=1, reverse=True)
    needed = rest > (1 - threshold) * mass.sum(axis=1, keepdims=True)
    chosen = forced | (others >= jnp.where(needed, descending, jnp.inf).min(axis=1, keepdims=True))
    split = XATTENTION_BLOCK // BLOCK
    return Selection(chosen.repeat(split, axis=0).repeat(split, axis=1))


def _line_masses(head: Head) -> tuple[Float[Array, " keys"], Float[Array, " keys"]]:
    """The last queries' attention, summed along each column and each diagonal."""
    positions = head.end - 1 - jnp.arange(LAST_QUERIES)  # backwards, which the skew below needs
    real = (positions >= head.start)[:, None]
    queries = head.queries[jnp.maximum(positions - head.start, 0)]

    def masked(first: Array, keys: Array) -> Array:
        seen = real & head.sees(positions, first + jnp.arange(len(keys)))
        return jnp.where(seen, head.scores(queries, keys), HIDDEN)

    def add_total(log_total: Array, first: Array, keys: Array) -> Array:
        return jnp.logaddexp(log_total, jax.nn.logsumexp(masked(first, keys), axis=1))

    log_total = _over_keys(head, add_total, jnp.full(LAST_QUERIES, HIDDEN))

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
        scores = jnp.where(seen, head.scores(queries, strided), HIDDEN)
        found = jax.nn.logsumexp(scores.reshape(len(queries), -1, cells), axis=2)
        return lax.dynamic_update_slice_in_dim(log_masses, found, first // XATTENTION_BLOCK, 1)

    empty = jnp.full((len(queries), len(head.keys) // XATTENTION_BLOCK), HIDDEN)
    masses = jax.nn.softmax(_over_keys(head, add_blocks, empty), axis=1)
    masses = jnp.where((positions < head.end)[:, None], masses, 0)
    return masses.reshape(-1, cells, masses.shape[1]).sum(axis=1)


def _over_keys(head: Head, visit: Callable[[Carry, Array, Array], Carry], start: Carry) -> Carry:
    """Folds `visit(carry, first position, keys)` over the chunks that hold live keys."""

    def fold(most: int) -> Carry:
        size = math.gcd(most, len(head.keys))

        def step(number: Array, carry: Carry) -> Carry:
            first = number * size
            return visit(carry, first, lax.dynamic_slice_in_dim(head.keys, first, size))

        return lax.fori_loop(0, -(-head.end // size), step, start)

    return lax.platform_dependent(cpu=lambda: fold(CPU_CHUNK), default=lambda: fold(GPU_CHUNK))


def _add_at(sums: Array, more: Array, first: Array) -> Array:
    more += lax.dynamic_slice_in_dim(sums, first, len(more))
    return lax.dynamic_update_slice_in_dim(sums, more, first, 0)
