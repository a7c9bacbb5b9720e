"""Lays prefill and decode out as tiles for the GPU kernel, and gathers its results.

The query heads that share a KV head are folded into a tile's rows: a sequence's row r is at
position r // group.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.attention import attend
from pallas_kernels.gpu.job import load_pages
from pallas_kernels.gpu.layouts import ROWS, Ref
from pallas_kernels.gpu.softmax import hide_unseen
from pallas_kernels.gpu.tuning import Schedule, current_tuning
from pallas_kernels.options import MASKED, AttentionOptions, Backend
from pallas_kernels.paged_attention.tiles import cut_into_tiles, fold_heads, owners, unfold_heads


class Work(NamedTuple):
    sequence: Array  # [tiles] row of the page table
    first_row: Array  # [tiles] counted from the sequence's position 0
    begin: Array  # [tiles] the first key that the tile sees
    length: Array  # [tiles] the sequence's
    first_blocks: Array  # [tiles, splits]
    block_counts: Array  # [tiles, splits]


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
    schedule = _prefill_schedule(pages)
    tile_rows = ROWS * schedule.consumers
    sizes = jnp.diff(query_starts)
    tiles = cut_into_tiles(sizes * group, tile_rows, tokens * group)
    live = jnp.arange(len(tiles.sequence)) < tiles.used
    first_rows = (lengths - sizes)[tiles.sequence] * group + tiles.offset
    tile_lengths = jnp.where(live, lengths[tiles.sequence], 0)
    work = _plan(tiles.sequence, first_rows, tile_lengths, group, options, schedule, splits=1)

    rows = (query_starts[tiles.sequence] * group + tiles.offset)[:, None] + jnp.arange(tile_rows)
    rows = jnp.minimum(rows, tokens * group - 1)[:, None, :]
    first_heads = jnp.arange(kv_heads)[:, None] * group
    tiled = queries[rows // group, first_heads + rows % group]
    (outputs,) = _attend_tiles(tiled, pages, page_table, work, group, options, schedule, backend)

    sequence = owners(query_starts[1:], tokens)
    offsets = jnp.arange(tokens) - query_starts[sequence]
    rows = (tiles.first[sequence] * tile_rows + offsets * group)[:, None, None] + jnp.arange(group)
    index = (rows // tile_rows, jnp.arange(kv_heads)[:, None], 0, rows % tile_rows)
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
    tile_rows = min(ROWS, -(-rows // 8) * 8)
    tiles_each = -(-rows // tile_rows)
    gpu = current_gpu()
    tuning = current_tuning()
    schedule = tuning.decode
    if options.invariant:
        schedule, splits = schedule._replace(block_keys=_prefill_schedule(pages).block_keys), 1
    elif splits is None:
        most_keys = page_table.shape[1] * page_size
        most_keys = min(most_keys, options.window or most_keys)
        useful = min(31, -(-most_keys // tuning.min_split_keys))
        splits = max(1, min(useful, gpu.blocks_to_fill // (sequences * tiles_each * kv_heads)))

    sequence, tile = jnp.divmod(jnp.arange(sequences * tiles_each), tiles_each)
    first_rows = (lengths[sequence] - tokens) * group + tile * tile_rows
    work = _plan(sequence, first_rows, lengths[sequence], group, options, schedule, splits)

    padding = ((0, 0), (0, 0), (0, tiles_each * tile_rows - rows), (0, 0))
    tiled = jnp.pad(fold_heads(queries, kv_heads), padding)
    tiled = tiled.reshape(sequences, kv_heads, tiles_each, tile_rows, head_size).swapaxes(1, 2)
    tiled = tiled.reshape(-1, kv_heads, tile_rows, head_size)
    parts = _attend_tiles(tiled, pages, page_table, work, group, options, schedule, backend)
    tile_rows = min(tile_rows, rows)  # dropped before the merge, the padding costs no launch
    parts = [part[:, :, :, :tile_rows] for part in parts]
    merged = parts[0][:, :, 0] if splits == 1 else _merge(work, *parts)

    merged = merged.reshape(sequences, tiles_each, kv_heads, tile_rows, head_size).swapaxes(1, 2)
    merged = merged.reshape(sequences, kv_heads, -1, head_size)[:, :, :rows]
    return unfold_heads(merged, tokens).astype(queries.dtype)


def _prefill_schedule(pages: Array) -> Schedule:
    _, _, _, page_size, head_size = pages.shape
    tuning = current_tuning()
    if head_size > 128:  # only a lone warpgroup has the registers
        return tuning.decode
    straddles_pages = (
        page_size > tuning.prefill.block_keys and page_size % tuning.prefill.block_keys
    )
    return tuning.prefill._replace(block_keys=64) if straddles_pages else tuning.prefill


def _plan(
    sequence: Array,
    first_rows: Array,
    lengths: Array,
    group: int,
    options: AttentionOptions,
    schedule: Schedule,
    splits: int,
) -> Work:
    ends = jnp.clip((first_rows + ROWS * schedule.consumers - 1) // group + 1, 0, lengths)
    begins = jnp.zeros_like(ends)
    if options.window is not None:
        begins = jnp.maximum(first_rows // group - options.window + 1, 0)
    first = (begins // schedule.block_keys)[:, None]
    last = -(-ends // schedule.block_keys)[:, None]
    each = jnp.maximum(
        -((first - last) // splits), current_tuning().min_split_keys // schedule.block_keys
    )
    first_blocks = first + each * jnp.arange(splits)
    block_counts = jnp.clip(last - first_blocks, 0, each)
    return Work(sequence, first_rows, begins, lengths, first_blocks, block_counts)


def _attend_tiles(
    queries: Array,
    pages: Array,
    page_table: Array,
    work: Work,
    group: int,
    options: AttentionOptions,
    schedule: Schedule,
    backend: Backend,
) -> list[Array]:
    """Attends [tiles, kv_heads, rows, head_size] queries.

    Returns each split's output, [tiles, kv_heads, splits, rows, head_size], and with several
    splits, the base-2 logs of their softmax masses, [tiles, kv_heads, splits, 64].
    """
    tiles, kv_heads, *tile_shape = queries.shape
    splits = work.first_blocks.shape[1]

    class Job:
        def __init__(self, queries: Ref, pages: Ref, table: Ref, *refs: Ref) -> None:
            plan, (output, *log_mass) = Work(*refs[: len(work)]), refs[len(work) :]
            # A sequence's last tiles take longest, so they start first.
            tile = tiles - 1 - lax.axis_index("tile")
            self.head, split = lax.axis_index("head"), lax.axis_index("split")
            self.steps = plan.block_counts[tile, split]
            self.queries = queries.at[tile, self.head]
            self.output = output.at[tile, self.head, split]
            self.log_mass = log_mass[0].at[tile, self.head, split] if log_mass else None
            self.pages, self.table = pages, table.at[plan.sequence[tile]]
            self.first_row, self.first_block = plan.first_row[tile], plan.first_blocks[tile, split]
            self.begin, self.length = plan.begin[tile], plan.length[tile]

        def key(self, step: Array) -> Array:
            return (self.first_block + step) * schedule.block_keys

        def load(self, step: Array, half: int, stage: Ref, barrier: Ref | None) -> None:
            where = self.head, self.key(step), self.length
            load_pages(self.pages, self.table, *where, half, stage, barrier)

        def written(self, step: Array) -> tuple[Array, Array]:
            return self.begin - self.key(step), self.length - self.key(step)

        def mask(self, step: Array, scores: Array, first_row: Array | int) -> Array:
            lead = self.first_row + first_row - self.key(step) * group
            return hide_unseen(scores, lead, group, options.window)

    outputs = [jax.ShapeDtypeStruct((tiles, kv_heads, splits, *tile_shape), queries.dtype)]
    if splits > 1:
        outputs.append(jax.ShapeDtypeStruct((tiles, kv_heads, splits, ROWS), jnp.float32))
    results = attend(
        Job,
        (queries, pages, page_table, *work),
        outputs,
        {"head": kv_heads, "split": splits, "tile": tiles},
        pages=pages,
        schedule=schedule,
        options=options,
        backend=backend,
    )
    return list(results)


def _merge(work: Work, partial: Array, log_mass: Array) -> Array:
    """Averages the splits by their softmax mass. A split with no keys wrote nothing."""
    written = (work.block_counts > 0)[:, None, :, None, None]
    log_mass = jnp.where(written, log_mass[..., None], MASKED)
    # One reduction, where the largest and then the sum would take a launch each.
    total = lax.reduce(log_mass, jnp.float32(MASKED), jnp.logaddexp2, (2,))
    return (jnp.exp2(log_mass - total[:, :, None]) * jnp.where(written, partial, 0)).sum(axis=2)
