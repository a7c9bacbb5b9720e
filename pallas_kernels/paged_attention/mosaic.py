"""Lays prefill and decode out as tiles for the Hopper kernel, and gathers its results."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.paged_attention.hopper import BLOCK_KEYS, TILE_ROWS, Work, attend_tiles
from pallas_kernels.paged_attention.options import MASKED, AttentionOptions, Backend
from pallas_kernels.paged_attention.tiles import cut_into_tiles, fold_heads, owners, unfold_heads

# Two resident blocks on each of an H100's 132 multiprocessors, twice over.
BLOCKS_TO_FILL_GPU = 528
# A shorter split would spend more on its set-up and partial result than on its keys.
MIN_BLOCKS_PER_SPLIT = 4


def prefill(
    queries: Array,
    pages: Array,
    page_table: Array,
    lengths: Array,
    query_starts: Array,
    options: AttentionOptions,
    backend: Backend,
) -> Array:
    tokens, heads, head_size = queries.shape
    kv_heads = pages.shape[1]
    group = heads // kv_heads
    sizes = jnp.diff(query_starts)
    tiles = cut_into_tiles(sizes * group, TILE_ROWS, tokens * group)
    live = jnp.arange(len(tiles.sequence)) < tiles.used
    first_rows = (lengths - sizes)[tiles.sequence] * group + tiles.offset
    tile_lengths = jnp.where(live, lengths[tiles.sequence], 0)
    work = _plan(tiles.sequence, first_rows, tile_lengths, group, options, splits=1)

    rows = (query_starts[tiles.sequence] * group + tiles.offset)[:, None] + jnp.arange(TILE_ROWS)
    rows = jnp.minimum(rows, tokens * group - 1)[:, None, :]
    first_heads = jnp.arange(kv_heads)[:, None] * group
    tiled = queries[rows // group, first_heads + rows % group]
    outputs, _ = attend_tiles(tiled, pages, page_table, work, group, options, backend)

    sequence = owners(query_starts[1:], tokens)
    offsets = jnp.arange(tokens) - query_starts[sequence]
    rows = (tiles.first[sequence] * TILE_ROWS + offsets * group)[:, None, None] + jnp.arange(group)
    index = (rows // TILE_ROWS, jnp.arange(kv_heads)[:, None], 0, rows % TILE_ROWS)
    return outputs.at[index].get(mode="clip").reshape(tokens, heads, head_size)


def decode(
    queries: Array,
    pages: Array,
    page_table: Array,
    lengths: Array,
    options: AttentionOptions,
    backend: Backend,
    splits: int | None,
) -> Array:
    sequences, tokens, heads, head_size = queries.shape
    _, kv_heads, _, page_size, _ = pages.shape
    group = heads // kv_heads
    rows = tokens * group
    # Only a tile's real rows travel to and from the kernel, in the eights that TMA copies.
    tile_rows = min(TILE_ROWS, -(-rows // 8) * 8)
    tiles_each = -(-rows // tile_rows)
    if options.invariant:
        splits = 1
    elif splits is None:
        most_keys = page_table.shape[1] * page_size
        most_keys = min(most_keys, options.window or most_keys)
        useful = -(-most_keys // (BLOCK_KEYS * MIN_BLOCKS_PER_SPLIT))
        splits = max(1, min(useful, BLOCKS_TO_FILL_GPU // (sequences * tiles_each * kv_heads)))

    sequence, tile = jnp.divmod(jnp.arange(sequences * tiles_each), tiles_each)
    first_rows = (lengths[sequence] - tokens) * group + tile * tile_rows
    work = _plan(sequence, first_rows, lengths[sequence], group, options, splits)

    padding = ((0, 0), (0, 0), (0, tiles_each * tile_rows - rows), (0, 0))
    tiled = jnp.pad(fold_heads(queries, kv_heads), padding)
    tiled = tiled.reshape(sequences, kv_heads, tiles_each, tile_rows, head_size).swapaxes(1, 2)
    tiled = tiled.reshape(-1, kv_heads, tile_rows, head_size)
    partial, log_mass = attend_tiles(tiled, pages, page_table, work, group, options, backend)
    merged = partial[:, :, 0] if splits == 1 else _merge(partial, log_mass[..., :tile_rows], work)

    merged = merged.reshape(sequences, tiles_each, kv_heads, tile_rows, head_size).swapaxes(1, 2)
    merged = merged.reshape(sequences, kv_heads, -1, head_size)[:, :, :rows]
    return unfold_heads(merged, tokens).astype(queries.dtype)


def _plan(
    sequence: Array,
    first_rows: Array,
    lengths: Array,
    group: int,
    options: AttentionOptions,
    splits: int,
) -> Work:
    ends = jnp.clip((first_rows + TILE_ROWS - 1) // group + 1, 0, lengths)
    begins = jnp.zeros_like(ends)
    if options.window is not None:
        begins = jnp.maximum(first_rows // group - options.window + 1, 0)
    first, last = (begins // BLOCK_KEYS)[:, None], -(-ends // BLOCK_KEYS)[:, None]
    each = jnp.maximum(-((first - last) // splits), MIN_BLOCKS_PER_SPLIT)
    first_blocks = first + each * jnp.arange(splits)
    block_counts = jnp.clip(last - first_blocks, 0, each)
    return Work(sequence, first_rows, begins, ends, first_blocks, block_counts)


def _merge(partial: Array, log_mass: Array, work: Work) -> Array:
    """Averages the splits by their softmax mass. A split with no keys wrote nothing."""
    written = (work.block_counts > 0)[:, None, :, None, None]
    log_mass = jnp.where(written, log_mass[..., None], MASKED)
    weights = jnp.exp2(log_mass - log_mass.max(axis=2, keepdims=True))
    return (weights * jnp.where(written, partial, 0)).sum(axis=2) / weights.sum(axis=2)
