"""Planning a step's attention as a balanced list of work items, on the device.

- Row: the query heads that share a KV head are folded into rows. A sequence's row r is head
  `r % group_size` of its token `r // group_size`.
- Tile: consecutive rows of one sequence.
- Work item: a tile with a range of key blocks.
- Job: one KV head of a work item, or one part of that head's value columns.

The items are listed longest first. In each turn, each of a fixed number of thread blocks takes one
job, in forward order on even turns and in reverse order on odd ones. A tile with more keys than a
thread block's share is split into several items, whose partial results are merged afterwards.

With batch invariance, a tile is split only between segments. Its first item leaves one partial
result, and each later item leaves one for each segment. There are then many, so each takes only the
rows that its tile has, and `partial` counts rows instead of whole tiles.

Orders and running sums come from comparing all pairs, which XLA fuses. A sort or a scan would take
several launches.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.gpu.tuning import Tuning
from pallas_kernels.paged_attention.segments import Segments
from pallas_kernels.utils import cdiv

# The planner tries cutting the step's keys into this many items for each thread block, and keeps
# the cut whose busiest thread block ends first. With 0, nothing is split.
ITEMS_PER_BLOCK = (0, 0.75, 1, 1.5, 2)
# Splits that end at segments are uneven, and a finer cut evens them out.
INVARIANT_ITEMS_PER_BLOCK = (*ITEMS_PER_BLOCK, 4)
UNSPLIT = -1


class PlanShape(NamedTuple):
    """The static sizes of a step's attention, which are known when it is compiled."""

    num_tiles: int
    tile_rows: int
    group_size: int  # query heads for each KV head
    num_kv_heads: int
    block_keys: int
    window: int | None
    resident_blocks: int  # thread blocks that the card runs at once
    max_splits: int  # of one tile
    tuning: Tuning
    jobs_per_head: int = 1
    segments: Segments | None = None  # with batch invariance
    segment_partial_rows: int = 0  # the room for their partial results, for each KV head

    @property
    def jobs_per_item(self) -> int:
        return self.num_kv_heads * self.jobs_per_head

    @property
    def items_per_block(self) -> tuple[float, ...]:
        return INVARIANT_ITEMS_PER_BLOCK if self.segments else ITEMS_PER_BLOCK

    @property
    def max_extra_items(self) -> int:
        """The most items that splitting can add."""
        max_target_items = _target_items(self, max(self.items_per_block))
        return min(max_target_items - 1, self.num_tiles * (self.max_splits - 1))

    @property
    def max_items(self) -> int:
        return self.num_tiles + self.max_extra_items

    @property
    def max_split_tiles(self) -> int:
        return min(self.num_tiles, self.max_extra_items)

    @property
    def max_partials(self) -> int:
        return self.max_split_tiles + self.max_extra_items

    @property
    def partial_rows(self) -> int:
        """The rows of partial results for each KV head."""
        return self.segment_partial_rows if self.segments else self.max_partials * self.tile_rows

    @property
    def thread_blocks(self) -> int:
        return min(self.resident_blocks, self.max_items * self.jobs_per_item)


class Tiles(NamedTuple):
    """The step's tiles. Each field is [tiles], and a padding tile has no rows."""

    sequence: Array  # row of the page table
    length: Array  # the keys of the whole sequence
    position_row: Array  # the first row, counted from the sequence's position 0
    query_row: Array  # the first row, counted from the step's token 0
    num_rows: Array


class WorkItems(NamedTuple):
    """The step's work items. Each field is [items], and a padding item has no key blocks.

    The first five fields are those of the item's tile.
    """

    sequence: Array
    length: Array
    position_row: Array
    query_row: Array
    num_rows: Array
    first_block: Array
    num_blocks: Array
    partial: Array  # where its first partial result goes, or UNSPLIT if it writes the output


class Merges(NamedTuple):
    """The tiles whose partial results must be merged. Each field is [split tiles]."""

    query_row: Array
    num_rows: Array
    first_partial: Array
    num_partials: Array


class Plan(NamedTuple):
    """The work of the attention kernel, and of the merge kernel that follows it."""

    num_items: Array  # [1]
    items: WorkItems
    num_merges: Array  # [1]
    merges: Merges


def ragged_tiles(shape: PlanShape, lengths: Array, query_starts: Array) -> Tiles:
    """Cut each sequence's new rows into tiles."""
    num_tokens = jnp.diff(query_starts)
    num_rows = jnp.where(lengths > 0, num_tokens * shape.group_size, 0)
    counts = cdiv(num_rows, shape.tile_rows)
    sequence, tile_in_sequence, is_live = _expand(
        _exclusive_cumsum(counts), counts, shape.num_tiles
    )
    offset = tile_in_sequence * shape.tile_rows
    return Tiles(
        sequence=sequence,
        length=lengths[sequence],
        position_row=(lengths - num_tokens)[sequence] * shape.group_size + offset,
        query_row=query_starts[sequence] * shape.group_size + offset,
        num_rows=jnp.where(is_live, jnp.minimum(num_rows[sequence] - offset, shape.tile_rows), 0),
    )


def make_plan(shape: PlanShape, lengths: Array, query_starts: Array) -> Plan:
    """Cut the step into tiles, split the long ones, and list the items longest first."""
    tiles = ragged_tiles(shape, lengths, query_starts)
    first_block, num_blocks = _visible_blocks(shape, tiles)
    splits, first_item = _choose_splits(shape, tiles.num_rows, first_block, num_blocks)
    is_split = splits > 1
    num_partials = _partials_before(shape, first_block, num_blocks, splits, splits)
    partial_size = tiles.num_rows if shape.segments else jnp.ones_like(splits)
    first_partial = _exclusive_cumsum(jnp.where(is_split, num_partials * partial_size, 0))

    tile, split, is_live = _expand(first_item, splits, shape.max_items)
    cut = first_block[tile], num_blocks[tile], splits[tile], split
    begin, end = _split_range(shape, *cut)
    partial = first_partial[tile] + _partials_before(shape, *cut) * partial_size[tile]
    items = WorkItems(
        **{name: field[tile] for name, field in tiles._asdict().items()},
        first_block=first_block[tile] + begin,
        num_blocks=jnp.where(is_live, end - begin, 0),
        partial=jnp.where(is_split[tile], partial, UNSPLIT),
    )
    counts = is_split.astype(jnp.int32)
    merged_tiles, _, _ = _expand(_exclusive_cumsum(counts), counts, shape.max_split_tiles)
    merges = Merges(
        tiles.query_row[merged_tiles],
        tiles.num_rows[merged_tiles],
        first_partial[merged_tiles],
        num_partials[merged_tiles],
    )
    return Plan(splits.sum(keepdims=True), items, counts.sum(keepdims=True), merges)


def job_for_turn(turn: Array, block: Array, thread_blocks: int) -> Array:
    """Return a thread block's job in this turn. Job j belongs to item `j // jobs_per_item`."""
    index_in_turn = jnp.where(lax.rem(turn, 2) == 0, block, thread_blocks - 1 - block)
    return turn * thread_blocks + index_in_turn


def _visible_blocks(shape: PlanShape, tiles: Tiles) -> tuple[Array, Array]:
    """The first key block that any of a tile's rows sees, and how many they see."""
    end = (tiles.position_row + tiles.num_rows - 1) // shape.group_size + 1
    begin = jnp.zeros_like(end)
    if shape.window is not None:
        begin = jnp.maximum(tiles.position_row // shape.group_size - shape.window + 1, 0)
    first_block = begin // shape.block_keys
    num_blocks = jnp.maximum(cdiv(end, shape.block_keys) - first_block, 0)
    return first_block, jnp.where(tiles.num_rows > 0, num_blocks, 0)


def _choose_splits(
    shape: PlanShape, num_rows: Array, first_block: Array, num_blocks: Array
) -> tuple[Array, Array]:
    """For each tile, how many items it becomes, and where the first of them is in the list."""
    min_blocks = cdiv(shape.tuning.min_split_keys, shape.block_keys)
    max_splits_per_tile = jnp.clip(num_blocks // min_blocks, 1, shape.max_splits)
    if shape.segments:
        max_splits_per_tile = jnp.minimum(
            max_splits_per_tile, shape.segments.max_splits(first_block, num_blocks)
        )

    def cut(target_items: Array) -> tuple[Array, Array]:
        max_blocks_per_item = jnp.maximum(cdiv(num_blocks.sum(), target_items), 1)
        splits = jnp.minimum(cdiv(num_blocks, max_blocks_per_item), max_splits_per_tile)
        if shape.segments:
            # Tiles that need the least room get it first, so a prompt cannot crowd out a decode.
            num_partials = _partials_before(shape, first_block, num_blocks, splits, splits)
            room = jnp.where(splits > 1, num_partials * num_rows, 0)
            fits = _exclusive_cumsum(room, rank=room) + room <= shape.partial_rows
            splits = jnp.where(fits, splits, 1)
        return splits, _exclusive_cumsum(splits, rank=-cdiv(num_blocks, jnp.maximum(splits, 1)))

    if not shape.max_extra_items:
        return cut(jnp.int32(1))
    targets = jnp.array(
        [_target_items(shape, items_per_block) for items_per_block in shape.items_per_block]
    )
    splits, first_item = jax.vmap(cut)(targets)
    cost_of = functools.partial(_busiest_block_cost, shape, num_rows, first_block, num_blocks)
    costs = jax.vmap(cost_of)(splits, first_item)
    best = jnp.argmin(costs)  # Among equal cuts, this takes the coarsest.
    return splits[best], first_item[best]


def _busiest_block_cost(
    shape: PlanShape,
    num_rows: Array,
    first_block: Array,
    num_blocks: Array,
    splits: Array,
    first_item: Array,
) -> Array:
    """The work of the busiest thread block, in keys."""
    tile, split, is_live = _expand(first_item, splits, shape.max_items)
    begin, end = _split_range(shape, first_block[tile], num_blocks[tile], splits[tile], split)
    # A partial row is written and read in float32, which moves as many bytes as two keys do.
    merge_cost = jnp.where(splits[tile] > 1, 2 * num_rows[tile], 0)
    if shape.segments:  # Each further segment moves as much, whether it is folded or merged.
        num_segments = shape.segments.num_touched(
            first_block[tile] + begin, first_block[tile] + end
        )
        merge_cost += 2 * num_rows[tile] * (num_segments - 1)
    cost = (end - begin) * shape.block_keys + shape.tuning.setup_keys + merge_cost
    cost = jnp.where(is_live, cost, 0)

    turns = jnp.arange(cdiv(shape.max_items * shape.jobs_per_item, shape.resident_blocks))
    jobs = job_for_turn(turns[:, None], jnp.arange(shape.resident_blocks), shape.resident_blocks)
    return cost.at[jobs // shape.jobs_per_item].get(mode="fill", fill_value=0).sum(axis=0).max()


def _target_items(shape: PlanShape, items_per_block: float) -> int:
    return max(1, math.floor(items_per_block * shape.resident_blocks / shape.jobs_per_item))


def _split_range(
    shape: PlanShape, first_block: Array, num_blocks: Array, splits: Array, split: Array
) -> tuple[Array, Array]:
    """Return a split's range of key blocks, counted from its tile's first.

    The splits of a tile differ by one block at most, unless they must end at segments.
    """
    splits = jnp.maximum(splits, 1)
    if shape.segments:
        start_of = functools.partial(shape.segments.split_start, first_block, num_blocks, splits)
        return start_of(split), start_of(split + 1)
    return lax.div(num_blocks * split, splits), lax.div(num_blocks * (split + 1), splits)


def _partials_before(
    shape: PlanShape, first_block: Array, num_blocks: Array, splits: Array, split: Array
) -> Array:
    """Return how many partial results the splits of a tile before this one leave."""
    if not shape.segments:
        return split
    start_of = functools.partial(
        shape.segments.split_start, first_block, num_blocks, jnp.maximum(splits, 1)
    )
    unfolded = shape.segments.num_touched(first_block + start_of(1), first_block + start_of(split))
    return jnp.minimum(split, 1) + unfolded


def _exclusive_cumsum(counts: Array, rank: Array | None = None) -> Array:
    """For each entry, the sum of those before it: in order of `rank`, and then of their index."""
    index = jnp.arange(len(counts))
    is_before = index < index[:, None]
    if rank is not None:
        is_before = jnp.where(rank == rank[:, None], is_before, rank < rank[:, None])
    return jnp.where(is_before, counts, 0).sum(axis=1)


def _expand(starts: Array, counts: Array, size: int) -> tuple[Array, Array, Array]:
    """Map each of `size` slots to its owner, where owner i has `counts[i]` from `starts[i]` on.

    Returns each slot's owner, its index among that owner's slots, and whether it has an owner.
    """
    slots = jnp.arange(size)
    is_owner = (starts <= slots[:, None]) & (slots[:, None] < starts + counts)
    owner = jnp.where(is_owner, jnp.arange(len(starts)), -1).max(axis=1)
    has_owner = owner >= 0
    owner = jnp.maximum(owner, 0)
    return owner, jnp.where(has_owner, slots - starts[owner], 0), has_owner
