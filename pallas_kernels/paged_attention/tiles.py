"""Cutting a ragged batch into tiles that each belong to one sequence."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.utils import cdiv, max_tiles


class RaggedTiles(NamedTuple):
    """A static number of tiles, of which the first `used` cover the batch."""

    used: Array  # tiles in use; the rest are padding
    first: Array  # [sequences] each sequence's first tile
    sequence: Array  # [tiles] the sequence that each tile belongs to
    offset: Array  # [tiles] where each tile starts within its sequence


def cut_into_tiles(sizes: Array, tile_size: int, max_total: int) -> RaggedTiles:
    """Cut sequences of `sizes` items, which add up to `max_total` at most, into tiles."""
    num_tiles = max_tiles(max_total, len(sizes), tile_size)
    counts = cdiv(sizes, tile_size)
    ends = jnp.cumsum(counts)
    tiles = jnp.arange(num_tiles)
    sequence = _segment_ids(ends, num_tiles)
    first = ends - counts
    return RaggedTiles(ends[-1], first, sequence, (tiles - first[sequence]) * tile_size)


def _segment_ids(ends: Array, num_items: int) -> Array:
    """The segment that holds each of `num_items` items. Padding goes to the last segment."""
    segment_ids = jnp.searchsorted(ends, jnp.arange(num_items), side="right", method="compare_all")
    return jnp.minimum(segment_ids, len(ends) - 1)


def fold_heads(queries: Array, num_kv_heads: int) -> Array:
    """Fold the query heads of each KV head into rows, so that one matmul serves them all.

    [batch, tokens, heads, head_size] -> [batch, kv_heads, tokens * group_size, head_size]
    """
    batch, num_tokens, _, head_size = queries.shape
    grouped = queries.reshape(batch, num_tokens, num_kv_heads, -1, head_size)
    return grouped.swapaxes(1, 2).reshape(batch, num_kv_heads, -1, head_size)


def fold_sinks(sinks: Array | None, num_tokens: int, num_kv_heads: int) -> Array | None:
    """Return the sink of each row that `fold_heads` makes: [heads] -> [kv_heads, rows, 1]."""
    if sinks is None:
        return None
    return jnp.tile(sinks.reshape(num_kv_heads, -1, 1), (1, num_tokens, 1))


def unfold_heads(rows: Array, num_tokens: int) -> Array:
    """Undo `fold_heads`."""
    batch, num_kv_heads, _, head_size = rows.shape
    grouped = rows.reshape(batch, num_kv_heads, num_tokens, -1, head_size)
    return grouped.swapaxes(1, 2).reshape(batch, num_tokens, -1, head_size)
