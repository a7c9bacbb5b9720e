"""What a thread block does for one KV head of a work item."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import indexed
from pallas_kernels.gpu.attention_job import AttendSteps, load_pages, stage_output
from pallas_kernels.gpu.copies import fence
from pallas_kernels.gpu.layouts import ROWS, Ref, broadcast_rows
from pallas_kernels.gpu.sinks import apply_sinks
from pallas_kernels.gpu.softmax import apply_causal_mask, init_softmax
from pallas_kernels.paged_attention.fold import fold_lse, fold_output
from pallas_kernels.paged_attention.plan import UNSPLIT, PlanShape, WorkItems
from pallas_kernels.paged_attention.rows import LSE_COLUMNS, TileRows

FOLD_COLUMNS = 64  # of the running output that fit in registers beside a wide accumulator


class KernelRefs(NamedTuple):
    """The kernel's inputs, in the order in which they are passed, and then its outputs."""

    queries: Ref
    pages: Ref
    page_table: Ref
    num_items: Ref
    items: WorkItems
    sinks: Ref | None
    output: Ref
    partials: Ref | None = None  # if any tile can be split
    running: Ref | None = None  # with batch invariance


class PagedAttentionJob:
    """One KV head of a work item, whose output it computes from `first_column` on."""

    def __init__(
        self, shape: PlanShape, refs: KernelRefs, job_index: Array, first_column: Array | int
    ) -> None:
        self._shape = shape
        self._refs = refs
        self._first_column = first_column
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
            pages,
            self._page_table,
            self._kv_head,
            first_key,
            self._length,
            k_or_v,
            stage,
            barrier,
            self._first_column,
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

    def attend_and_store(self, attend: AttendSteps, first_row: Array | int, staging: Ref) -> None:
        self._store(first_row, *attend(0, self.num_steps), staging)

    def _store(
        self,
        first_row: Array | int,
        pieces: list[Array],
        lse: Array,
        staging: Ref,
        index: Array | int = 0,
    ) -> None:
        """Store the tile's output, or else the job's partial result of this index."""
        rows = self._rows()

        def store_output() -> None:
            output = pieces
            if self._refs.sinks is not None:
                output = apply_sinks(pieces, lse, self._row_sinks(rows, first_row))
            staged = stage_output(output, staging, self._first_column)
            rows.store(self._refs.output, first_row, staged)

        partials = self._refs.partials
        if partials is None:
            store_output()
            return
        slot = self._refs.items.partial[self._item]

        def store_partial() -> None:
            partial = rows.nth_partial(slot, index)
            for i, piece in enumerate(pieces):
                first_column = self._first_column + i * piece.shape[1]
                rows.store_partial(partials, partial, first_row, first_column, piece)

            # Every part of the values has the same logsumexp, and the first one stores it.
            @pl.when(self._first_column == 0)
            def _() -> None:
                repeated = lax.broadcast_in_dim(lse, (ROWS, LSE_COLUMNS), [0])
                lse_column = partials.shape[1] - LSE_COLUMNS
                rows.store_partial(partials, partial, first_row, lse_column, repeated)

        lax.cond(slot == UNSPLIT, store_output, store_partial)

    def _row_sinks(self, rows: TileRows, first_row: Array | int) -> Array:
        layout = plgpu.Layout.WGMMA.reduce(1)
        row = first_row + indexed.indices((ROWS,), 0, layout)
        return indexed.look_up(self._refs.sinks, rows.query_head(row), layout)

    def _first_key(self, step: Array) -> Array:
        return (self._first_block + step) * self._shape.block_keys

    def _rows(self) -> TileRows:
        """Reread the tile's rows from the plan, since the key loop needs the registers."""
        items = self._refs.items
        query_row = items.query_row[self._item]
        num_rows = items.num_rows[self._item]
        return TileRows(self._shape, self._kv_head, query_row, num_rows, self._first_column)


class InvariantAttentionJob(PagedAttentionJob):
    """A job that attends one segment at a time, while the loads run on across the boundaries.

    The job that has a tile's first keys folds its segments into one result. A later job cannot,
    since the fold goes from left to right, so it stores a partial result for each segment.
    """

    def attend_and_store(self, attend: AttendSteps, first_row: Array | int, staging: Ref) -> None:
        segments = self._shape.segments
        assert segments is not None

        def attend_segment(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            begin, index, running_lse = carry
            end = segments.end_of(self._first_block + begin) - self._first_block
            end = jnp.minimum(end, self.num_steps)
            pieces, lse = attend(begin, end)

            first_visible_key, _ = self.written_range(jnp.int32(0))
            is_first_item = (self._first_block == 0) | (first_visible_key >= 0)
            pieces, lse = self._fold_if(
                is_first_item & (index > 0), first_row, running_lse, pieces, lse
            )
            lax.cond(
                is_first_item & (end < self.num_steps),
                lambda: self._rows().store_running(self._running(first_row), first_row, pieces),
                lambda: self._store(
                    first_row, pieces, lse, staging, jnp.where(is_first_item, 0, index)
                ),
            )
            return end, index + 1, lse

        initial = jnp.int32(0), jnp.int32(0), init_softmax().row_max
        lax.while_loop(lambda carry: carry[0] < self.num_steps, attend_segment, initial)

    def _fold_if(
        self,
        condition: Array,
        first_row: Array | int,
        running_lse: Array,
        pieces: list[Array],
        lse: Array,
    ) -> tuple[list[Array], Array]:
        """Fold a segment into the running result if `condition` holds.

        A wide head takes a branch for each `FOLD_COLUMNS`. Within one branch, the assembler would
        load all of the running output first, and spill.
        """
        width = pieces[0].shape[1]
        is_wide = width * len(pieces) > 128
        pieces_per_branch = FOLD_COLUMNS // width if is_wide else len(pieces)
        folded = []
        for first in range(0, len(pieces), pieces_per_branch):
            if first > 0:
                indexed.keep_branches_apart()
            fold = functools.partial(self._fold, first_row, first * width, running_lse)
            group = pieces[first : first + pieces_per_branch]
            group, joint_lse = lax.cond(condition, fold, lambda *unchanged: unchanged, group, lse)
            folded += group
        return folded, joint_lse

    def _fold(
        self,
        first_row: Array | int,
        first_column: int,
        running_lse: Array,
        pieces: list[Array],
        lse: Array,
    ) -> tuple[list[Array], Array]:
        lse, running_weight, weight = fold_lse(running_lse, lse)
        rows = self._rows()
        running_pieces = rows.load_running(
            self._running(first_row), first_row, first_column, pieces
        )
        folded = [
            fold_output(
                running,
                broadcast_rows(running_weight, piece),
                piece,
                broadcast_rows(weight, piece),
                plgpu.Layout.WGMMA,
            )
            for running, piece in zip(running_pieces, pieces, strict=True)
        ]
        return folded, lse

    def _running(self, first_row: Array | int) -> Ref:
        """A consumer's running output, for which the key loop leaves no registers."""
        assert self._refs.running is not None
        rows = pl.ds(first_row, min(ROWS, self._shape.tile_rows))
        return self._refs.running.at[lax.axis_index("block"), rows]
