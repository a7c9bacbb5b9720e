"""Prefill and decode as jobs for the GPU kernel: each thread block runs its share of a plan."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import indexed
from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.attention import attend
from pallas_kernels.gpu.attention_job import AttentionJob, load_pages, stage_output
from pallas_kernels.gpu.copies import fence
from pallas_kernels.gpu.layouts import ROWS, Ref
from pallas_kernels.gpu.softmax import apply_causal_mask
from pallas_kernels.gpu.tuning import Schedule, current_tuning
from pallas_kernels.options import AttentionOptions, Backend
from pallas_kernels.paged_attention.merge import merge_splits
from pallas_kernels.paged_attention.plan import (
    UNSPLIT,
    PlanShape,
    WorkItems,
    job_for_turn,
    make_plan,
)
from pallas_kernels.paged_attention.rows import LSE_COLUMNS, TileRows
from pallas_kernels.paged_attention.tiles import max_tiles
from pallas_kernels.utils import cdiv


class KernelRefs(NamedTuple):
    """The kernel's inputs and then its outputs, in the order in which `_attend` passes them."""

    queries: Ref
    pages: Ref
    page_table: Ref
    num_items: Ref
    items: WorkItems
    output: Ref
    partials: Ref | None = None


def prefill(
    queries: Array,
    pages: Array,
    page_table: Array,
    lengths: Array,
    query_starts: Array,
    options: AttentionOptions,
    backend: Backend,
) -> Array:
    schedule, shape = configure(queries.shape, pages.shape, page_table.shape, options)
    return _attend(
        schedule, shape, queries, pages, page_table, lengths, query_starts, options, backend
    )


def decode(
    queries: Array,
    pages: Array,
    page_table: Array,
    lengths: Array,
    options: AttentionOptions,
    backend: Backend,
    splits: int | None,
) -> Array:
    schedule, shape = configure(queries.shape, pages.shape, page_table.shape, options, splits)
    num_sequences, num_tokens, _, _ = queries.shape
    query_starts = jnp.arange(num_sequences + 1) * num_tokens
    return _attend(
        schedule, shape, queries, pages, page_table, lengths, query_starts, options, backend
    )


def configure(
    queries_shape: tuple[int, ...],
    pages_shape: tuple[int, ...],
    page_table_shape: tuple[int, ...],
    options: AttentionOptions,
    max_splits: int | None = None,
) -> tuple[Schedule, PlanShape]:
    """Choose the thread block's schedule and the plan's static sizes from the arrays' shapes.

    Decode's queries have four axes, and prefill's have three.
    """
    *_, num_tokens, num_heads, head_size = queries_shape
    _, num_kv_heads, _, page_size, _ = pages_shape
    num_sequences, max_pages = page_table_shape
    group_size = num_heads // num_kv_heads
    tuning = current_tuning()

    def fit_to_shapes(schedule: Schedule) -> Schedule:
        # Only a thread block with one warpgroup has enough registers for such a head.
        if head_size > 128:
            return tuning.decode._replace(block_keys=64)
        straddles_pages = page_size > schedule.block_keys and page_size % schedule.block_keys
        return schedule._replace(block_keys=64) if straddles_pages else schedule

    if len(queries_shape) == 3:
        schedule = fit_to_shapes(tuning.prefill)
        blocks_per_multiprocessor = tuning.prefill_blocks
        tile_rows = ROWS * schedule.consumers
        num_tiles = max_tiles(num_tokens * group_size, min(num_sequences, num_tokens), tile_rows)
    else:
        schedule = fit_to_shapes(tuning.decode)
        if options.batch_invariant:
            schedule = schedule._replace(block_keys=fit_to_shapes(tuning.prefill).block_keys)
        blocks_per_multiprocessor = tuning.decode_blocks
        tile_rows = min(ROWS, num_tokens * group_size)
        num_tiles = num_sequences * cdiv(num_tokens * group_size, tile_rows)

    max_keys = max_pages * page_size
    if options.window is not None:
        max_keys = min(max_keys, options.window + tile_rows + schedule.block_keys)
    max_splits = min(max_splits or tuning.max_splits, cdiv(max_keys, tuning.min_split_keys))
    return schedule, PlanShape(
        num_tiles=num_tiles,
        tile_rows=tile_rows,
        group_size=group_size,
        num_kv_heads=num_kv_heads,
        block_keys=schedule.block_keys,
        window=options.window,
        resident_blocks=blocks_per_multiprocessor * current_gpu().multiprocessors,
        # The loop over jobs takes registers, which a wider head would have to spill.
        is_persistent=head_size <= 128,
        # Where a tile is split depends on the rest of the batch, and changes the order of sums.
        max_splits=1 if options.batch_invariant else max_splits,
        tuning=tuning,
    )


def _attend(
    schedule: Schedule,
    shape: PlanShape,
    queries: Array,
    pages: Array,
    page_table: Array,
    lengths: Array,
    query_starts: Array,
    options: AttentionOptions,
    backend: Backend,
) -> Array:
    # Layers with the same window make the same plan, and XLA keeps one of them.
    with jax.named_scope("attention_plan"):
        plan = make_plan(shape, lengths, query_starts)

    head_size = queries.shape[-1]
    rows = queries.reshape(-1, head_size)
    outputs = [jax.ShapeDtypeStruct(rows.shape, rows.dtype)]
    if shape.max_partials:
        partial_rows = shape.max_partials * shape.num_kv_heads * shape.tile_rows
        outputs.append(jax.ShapeDtypeStruct((partial_rows, head_size + LSE_COLUMNS), "float32"))
    with jax.named_scope("attention_kernel"):
        output, *partials = attend(
            partial(_for_each_job, shape),
            (rows, pages, page_table, plan.num_items, plan.items),
            outputs,
            {"block": shape.thread_blocks},
            pages=pages,
            schedule=schedule,
            options=options,
            backend=backend,
        )
    if partials:
        with jax.named_scope("attention_merge"):
            output = merge_splits(shape, plan, partials[0], output, backend)
    return output.reshape(queries.shape)


def _for_each_job(shape: PlanShape, run: Callable[[AttentionJob], None], *arguments: Ref) -> None:
    """Call `run` on each job that the plan assigns to the running thread block."""
    refs = KernelRefs(*arguments)
    num_jobs = refs.num_items[0] * shape.num_kv_heads
    block = lax.axis_index("block")
    if not shape.is_persistent:
        pl.when(block < num_jobs)(lambda: run(_PagedAttentionJob(shape, refs, block)))
        return
    num_full_turns = lax.div(num_jobs, shape.thread_blocks)
    has_one_more = job_for_turn(num_full_turns, block, shape.thread_blocks) < num_jobs

    @pl.loop(0, num_full_turns + has_one_more.astype(jnp.int32))
    def _(turn: Array) -> None:
        run(_PagedAttentionJob(shape, refs, job_for_turn(turn, block, shape.thread_blocks)))


class _PagedAttentionJob:
    """One KV head of a work item."""

    def __init__(self, shape: PlanShape, refs: KernelRefs, job_index: Array) -> None:
        self._shape = shape
        self._refs = refs
        self._item = lax.div(job_index, shape.num_kv_heads)
        self._kv_head = lax.rem(job_index, shape.num_kv_heads)
        self._first_block = refs.items.first_block[self._item]
        self._position_row = refs.items.position_row[self._item]
        self._length = refs.items.length[self._item]
        self._page_table = refs.page_table.at[refs.items.sequence[self._item]]
        self.num_steps = refs.items.num_blocks[self._item]

    def has_rows(self, first_row: Array | int) -> Array:
        return first_row < self._refs.items.num_rows[self._item]

    def prefetch_queries(self, staging: Ref, barrier: Ref | None) -> None:
        """Do nothing: the threads load these queries themselves while the first keys arrive."""

    def load_queries(self, first_row: Array | int, staging: Ref, barrier: Ref | None) -> None:
        # Mosaic syncs the warps around a store, so the previous job's output has left `staging`.
        self._rows().load(self._refs.queries, first_row, staging)
        fence()

    def load_kv(self, step: Array, k_or_v: int, stage: Ref, barrier: Ref | None) -> None:
        first_key = self._first_key(step)
        pages = self._refs.pages
        load_pages(
            pages, self._page_table, self._kv_head, first_key, self._length, k_or_v, stage, barrier
        )

    def written_range(self, step: Array) -> tuple[Array, Array]:
        begin = jnp.int32(0)
        if self._shape.window is not None:
            begin = lax.div(self._position_row, self._shape.group_size) - self._shape.window + 1
        return begin - self._first_key(step), self._length - self._first_key(step)

    def mask(self, step: Array, scores: Array, first_row: Array | int) -> Array:
        shape = self._shape
        row_offset = self._position_row + first_row - self._first_key(step) * shape.group_size
        return apply_causal_mask(
            scores, row_offset, shape.group_size, shape.window, indexed.indices
        )

    def store(self, first_row: Array | int, pieces: list[Array], lse: Array, staging: Ref) -> None:
        rows = self._rows()

        def store_output() -> None:
            stage_output(pieces, staging)
            rows.store(self._refs.output, first_row, staging)

        if self._refs.partials is None:
            store_output()
            return
        slot = self._refs.items.partial[self._item]

        def store_partial() -> None:
            first_column = 0
            for piece in [*pieces, lax.broadcast_in_dim(lse, (ROWS, LSE_COLUMNS), [0])]:
                rows.store_partial(self._refs.partials, slot, first_row, first_column, piece)
                first_column += piece.shape[1]

        lax.cond(slot == UNSPLIT, store_output, store_partial)

    def _first_key(self, step: Array) -> Array:
        return (self._first_block + step) * self._shape.block_keys

    def _rows(self) -> TileRows:
        """Reread the tile's rows from the plan, since the key loop needs the registers."""
        items = self._refs.items
        return TileRows(
            self._shape, self._kv_head, items.query_row[self._item], items.num_rows[self._item]
        )
