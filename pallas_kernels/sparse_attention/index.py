"""Which keys each block of a segment's queries attends."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

BLOCK = 64  # the size of a block of queries, and of a block of keys
NO_COLUMN = 2**30  # pads the columns, and sorts after every real key


class Span(NamedTuple):
    """The positions [start, end) of a segment. `start` is a multiple of `BLOCK`."""

    start: Array
    end: Array


class SparseIndex(NamedTuple):
    """The key blocks and single keys (columns) that each block of queries attends.

    Build it with `make_index`, which ensures that no key is named twice, and none that is not
    visible.
    """

    blocks: Array  # bool[heads, query_blocks, key_blocks]
    columns: Array  # [heads, a multiple of BLOCK] single keys, ascending
    column_mask: Array  # bool[heads, query_blocks, columns]


def make_index(
    blocks: Array, columns: Array, column_mask: Array, span: Span, window: int | None
) -> SparseIndex:
    """Build an index from any choice of blocks and columns, and add the diagonal blocks.

    `column_mask` may have one row for all of a head's query blocks.
    """
    num_heads, num_query_blocks, num_key_blocks = blocks.shape
    diagonal = (span.start // BLOCK + jnp.arange(num_query_blocks))[:, None]
    is_live = diagonal * BLOCK < span.end
    reach = window or num_key_blocks * BLOCK

    def in_window(block: Array, margin: int) -> Array:
        """Whether a key block is causal, and within the window by this margin.

        With `BLOCK - 1`, every query sees every key of it. With `1 - BLOCK`, some query sees some
        key.
        """
        return is_live & (block <= diagonal) & ((diagonal - block) * BLOCK + margin < reach)

    columns = jnp.where((columns >= 0) & (columns < span.end), columns, NO_COLUMN)
    padding = -columns.shape[1] % BLOCK if columns.size else BLOCK  # No array may be empty.
    columns = jnp.pad(columns, ((0, 0), (0, padding)), constant_values=NO_COLUMN)
    order = jnp.argsort(columns, axis=1)
    columns = jnp.take_along_axis(columns, order, axis=1)
    column_mask = jnp.pad(column_mask, ((0, 0), (0, 0), (0, padding)))
    column_mask = jnp.take_along_axis(column_mask, order[:, None], axis=2)
    used_columns = jnp.where(column_mask, columns[:, None], -1)
    # Drop repeated columns.
    column_mask = jnp.diff(lax.cummax(used_columns, axis=2), axis=2, prepend=-1) > 0
    column_blocks = (columns // BLOCK)[:, None]

    if window is not None:
        # Columns are not masked by position, so a column that only some of the queries see is
        # replaced by its whole block.
        on_edge = column_mask & ~in_window(column_blocks, margin=BLOCK - 1)
        block_index = (
            jnp.arange(num_heads)[:, None, None],
            jnp.arange(num_query_blocks)[:, None],
            column_blocks,
        )
        blocks = blocks.at[block_index].max(on_edge, mode="drop")
    key_block = jnp.arange(num_key_blocks)
    blocks = (blocks | (key_block == diagonal)) & in_window(key_block, margin=1 - BLOCK)
    column_mask &= in_window(column_blocks, margin=BLOCK - 1)
    column_mask &= ~jnp.take_along_axis(blocks, column_blocks, axis=2, mode="clip")
    return SparseIndex(blocks, columns, column_mask)


def attended_pairs(index: SparseIndex, span: Span, window: int | None) -> Array:
    """How many (query, key) pairs the index holds, for each head, as float32."""
    _, num_query_blocks, num_key_blocks = index.blocks.shape
    first = span.start + BLOCK * jnp.arange(num_query_blocks)[:, None]
    rows = jnp.clip(span.end - first, 0, BLOCK)

    def pairs_beyond(distance: int) -> Array:
        """The pairs of each tile whose key is at least this far before the query."""

        def clipped_sum(count: Array) -> Array:
            """The sum of `clip(n, 0, BLOCK)` for n up to `count`."""
            rising = jnp.clip(count, 0, BLOCK)
            return rising * (rising + 1) // 2 + BLOCK * jnp.maximum(count - BLOCK, 0)

        offset = jnp.clip(first - BLOCK * jnp.arange(num_key_blocks) - distance, -BLOCK, BLOCK)
        return clipped_sum(offset + rows) - clipped_sum(offset)

    in_tile = pairs_beyond(0) - (0 if window is None else pairs_beyond(window))
    in_blocks = jnp.where(index.blocks, in_tile, 0).sum(axis=2)
    return (in_blocks + index.column_mask.sum(axis=2) * rows[:, 0]).astype("float32").sum(axis=1)


def listed_blocks(index: SparseIndex) -> tuple[Array, Array]:
    """Each query block's key blocks in ascending order, and how many there are."""
    num_heads, num_query_blocks, num_key_blocks = shape = index.blocks.shape
    ranks = jnp.cumsum(index.blocks, axis=2, dtype=jnp.int32)
    list_positions = jnp.where(index.blocks, ranks - 1, num_key_blocks)
    targets = (
        jnp.arange(num_heads)[:, None, None],
        jnp.arange(num_query_blocks)[:, None],
        list_positions,
    )
    block_ids = lax.broadcasted_iota(jnp.int32, shape, 2)
    listed = (
        jnp.zeros(shape, jnp.int32).at[targets].set(block_ids, mode="drop", unique_indices=True)
    )
    return listed, ranks[..., -1]


def column_counts(index: SparseIndex) -> Array:
    """How far into its head's columns each query block reads."""
    counts = jnp.arange(1, index.columns.shape[1] + 1)
    return jnp.where(index.column_mask, counts, 0).max(axis=2)


def gather_columns(index: SparseIndex, pages: Array, page_table: Array) -> Array:
    """Gather each head's columns, as [heads, planes, columns, head_size] in the stored dtype.

    This runs once, and all of a head's query blocks share the result.
    """
    num_heads = len(index.columns)
    _, num_kv_heads, num_planes, page_size, _ = pages.shape
    # The slots of unused columns may hold NaN.
    is_used = index.column_mask.any(axis=1)[:, None]
    page_index, offset = jnp.divmod(jnp.where(is_used, index.columns[:, None], 0), page_size)
    kv_head = (jnp.arange(num_heads) // (num_heads // num_kv_heads))[:, None, None]
    plane = jnp.arange(num_planes)[:, None]
    gathered = pages.at[page_table[page_index], kv_head, plane, offset].get(mode="clip")
    return jnp.where(is_used[..., None], gathered, 0)
