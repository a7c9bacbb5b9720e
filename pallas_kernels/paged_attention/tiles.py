"""Cutting a ragged batch into tiles that each belong to one sequence."""

from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

Integers = TypeVar("Integers", int, Array)


class RaggedTiles(NamedTuple):
    used: Array  # tiles in use; the rest are padding
    first: Array  # [sequences] each sequence's first tile
    sequence: Array  # [tiles] the owner of each tile
    offset: Array  # [tiles] where each tile starts within its sequence


def cdiv(dividend: Integers, divisor: Integers | int) -> Integers:
    return (dividend + divisor - 1) // divisor


def max_tiles(max_total: int, sequences: int, tile_size: int) -> int:
    """Each sequence may leave its last tile all but empty."""
    return (max_total + sequences * (tile_size - 1)) // tile_size


def cut_into_tiles(sizes: Array, tile_size: int, max_total: int) -> RaggedTiles:
    """Tiles for sequences of `sizes` items, which add up to `max_total` at most."""
    num_tiles = max_tiles(max_total, len(sizes), tile_size)
    counts = cdiv(sizes, tile_size)
    ends = jnp.cumsum(counts)
    tiles = jnp.arange(num_tiles)
    sequence = owners(ends, num_tiles)
    first = ends - counts
    return RaggedTiles(ends[-1], first, sequence, (tiles - first[sequence]) * tile_size)


def owners(ends: Array, total: int) -> Array:
    """The segment that holds each of `total` items. Padding goes to the last segment."""
    found = jnp.searchsorted(ends, jnp.arange(total), side="right", method="compare_all")
    return jnp.minimum(found, len(ends) - 1)


def fold_heads(queries: Array, kv_heads: int) -> Array:
    """[n, tokens, heads, size] -> [n, kv_heads, tokens * group, size]: one product per KV head."""
    count, tokens, _, size = queries.shape
    grouped = queries.reshape(count, tokens, kv_heads, -1, size)
    return grouped.swapaxes(1, 2).reshape(count, kv_heads, -1, size)


def unfold_heads(rows: Array, tokens: int) -> Array:
    count, kv_heads, _, size = rows.shape
    grouped = rows.reshape(count, kv_heads, tokens, -1, size)
    return grouped.swapaxes(1, 2).reshape(count, tokens, -1, size)
