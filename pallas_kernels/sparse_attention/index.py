"""Which keys each block of a segment's queries attends."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

BLOCK = 64  # queries, and keys
NO_COLUMN = 2**30  # after every key


class Span(NamedTuple):
    """A segment's positions. `start` is a multiple of BLOCK."""

    start: Array
    end: Array


class SparseIndex(NamedTuple):
    """Made by `make_index`, so that it names every key once at most, and none out of sight."""

    blocks: Array  # bool[heads, query_blocks, key_blocks]
    columns: Array  # [heads, a multiple of BLOCK] single keys, ascending
    column_mask: Array  # bool[heads, query_blocks, columns]


def make_index(
    blocks: Array, columns: Array, column_mask: Array, span: Span, window: int | None
) -> SparseIndex:
    """Takes any choice of blocks and columns, and adds each query block's own keys.

    `column_mask` may have one row for all of a head's query blocks.
    """
    heads, query_blocks, key_blocks = blocks.shape
    own = (span.start // BLOCK + jnp.arange(query_blocks))[:, None]
    live = own * BLOCK < span.end
    reach = window or key_blocks * BLOCK

    def seen(block: Array, by: int) -> Array:
        """Whether the block's first or last key is in the window of the last or first query."""
        return live & (block <= own) & ((own - block) * BLOCK + by < reach)

    columns = jnp.where((columns >= 0) & (columns < span.end), columns, NO_COLUMN)
    padding = -columns.shape[1] % BLOCK if columns.size else BLOCK  # no array may be empty
    columns = jnp.pad(columns, ((0, 0), (0, padding)), constant_values=NO_COLUMN)
    order = jnp.argsort(columns, axis=1)
    columns = jnp.take_along_axis(columns, order, axis=1)
    column_mask = jnp.pad(column_mask, ((0, 0), (0, 0), (0, padding)))
    column_mask = jnp.take_along_axis(column_mask, order[:, None], axis=2)
    used = jnp.where(column_mask, columns[:, None], -1)
    column_mask = jnp.diff(lax.cummax(used, axis=2), axis=2, prepend=-1) > 0  # once each
    homes = (columns // BLOCK)[:, None]

    if window is not None:
        # Columns get no mask by position, so one that only some queries see takes its block.
        on_edge = column_mask & ~seen(homes, by=BLOCK - 1)
        place = jnp.arange(heads)[:, None, None], jnp.arange(query_blocks)[:, None], homes
        blocks = blocks.at[place].max(on_edge, mode="drop")
    every = jnp.arange(key_blocks)
    blocks = (blocks | (every == own)) & seen(every, by=1 - BLOCK)
    column_mask &= seen(homes, by=BLOCK - 1)
    column_mask &= ~jnp.take_along_axis(blocks, homes, axis=2, mode="clip")
    return SparseIndex(blocks, columns, column_mask)


def attended_pairs(index: SparseIndex, span: Span, window: int | None) -> Array:
    """How many (query, key) pairs the index holds, for each head, as float32."""
    _, query_blocks, key_blocks = index.blocks.shape
    first = span.start + BLOCK * jnp.arange(query_blocks)[:, None]
    rows = jnp.clip(span.end - first, 0, BLOCK)

    def pairs_beyond(distance: int) -> Array:
        """The pairs of each tile whose key is at least this far before the query."""

        def total(count: Array) -> Array:  # of clip(n, 0, BLOCK), for n up to `count`
            rising = jnp.clip(count, 0, BLOCK)
            return rising * (rising + 1) // 2 + BLOCK * jnp.maximum(count - BLOCK, 0)

        lead = jnp.clip(first - BLOCK * jnp.arange(key_blocks) - distance, -BLOCK, BLOCK)
        return total(lead + rows) - total(lead)

    in_tile = pairs_beyond(0) - (0 if window is None else pairs_beyond(window))
    in_blocks = jnp.where(index.blocks, in_tile, 0).sum(axis=2)
    return (in_blocks + index.column_mask.sum(axis=2) * rows[:, 0]).astype("float32").sum(axis=1)


def listed_blocks(index: SparseIndex) -> tuple[Array, Array]:
    """Each query block's key blocks in ascending order, and how many there are."""
    heads, query_blocks, key_blocks = shape = index.blocks.shape
    ranks = jnp.cumsum(index.blocks, axis=2, dtype=jnp.int32)
    places = jnp.where(index.blocks, ranks - 1, key_blocks)
    place = jnp.arange(heads)[:, None, None], jnp.arange(query_blocks)[:, None], places
    numbers = lax.broadcasted_iota(jnp.int32, shape, 2)
    listed = jnp.zeros(shape, jnp.int32).at[place].set(numbers, mode="drop", unique_indices=True)
    return listed, ranks[..., -1]


def column_counts(index: SparseIndex) -> Array:
    """How far into its head's columns each query block reads."""
    numbers = jnp.arange(1, index.columns.shape[1] + 1)
    return jnp.where(index.column_mask, numbers, 0).max(axis=2)


def gather_columns(index: SparseIndex, pages: Array, page_table: Array) -> Array:
    """[heads, K or V, columns, head_size], as stored. Once, for all of a head's query blocks."""
    heads, (_, kv_heads, _, page_size, _) = len(index.columns), pages.shape
    # The others' slots may hold NaN.
    used = index.column_mask.any(axis=1)[:, None]
    number, offset = jnp.divmod(jnp.where(used, index.columns[:, None], 0), page_size)
    head = (jnp.arange(heads) // (heads // kv_heads))[:, None, None]
    found = pages.at[page_table[number], head, jnp.arange(2)[:, None], offset].get(mode="clip")
    return jnp.where(used[..., None], found, 0)
