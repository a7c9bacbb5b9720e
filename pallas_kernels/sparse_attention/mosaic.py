"""Sparse attention as a job for the GPU kernel: one head's block of queries at a time."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu.attention import attend
from pallas_kernels.gpu.copies import start_copy
from pallas_kernels.gpu.job import Job, WholeTile, load_pages
from pallas_kernels.gpu.layouts import Ref, iota
from pallas_kernels.gpu.softmax import HIDDEN, hide_unseen
from pallas_kernels.gpu.tuning import Schedule, current_tuning
from pallas_kernels.options import AttentionOptions, Backend
from pallas_kernels.sparse_attention.index import (
    BLOCK,
    Span,
    SparseIndex,
    column_counts,
    gather_columns,
    listed_blocks,
)

WORD = 32  # bits of a column mask


def attend_segment(
    queries: Array,
    pages: Array,
    page_table: Array,
    span: Span,
    index: SparseIndex,
    options: AttentionOptions,
    backend: Backend,
) -> Array:
    heads, query_blocks, _ = index.blocks.shape
    bits = index.column_mask.reshape(heads, query_blocks, -1, WORD).astype(jnp.int32)
    tiled = queries.reshape(query_blocks, BLOCK, -1)
    schedule = current_tuning().sparse
    if pages.shape[4] > 128:  # only a lone warpgroup has the registers
        schedule = schedule._replace(producer=False, teams=1)
    (output,) = attend(
        partial(_run_job, options.window, schedule),
        (
            tiled,
            pages,
            page_table,
            jnp.stack(span),
            *listed_blocks(index),
            gather_columns(index, pages, page_table),
            -(-column_counts(index) // BLOCK),
            (bits << jnp.arange(WORD)).sum(axis=3),
        ),
        [jax.ShapeDtypeStruct(tiled.shape, tiled.dtype)],
        {"head": heads, "tile": -(-query_blocks // schedule.teams)},
        pages=pages,
        schedule=schedule,
        options=options,
        backend=backend,
    )
    return output.reshape(queries.shape)


def _run_job(
    window: int | None, schedule: Schedule, run: Callable[[Job], None], *refs: Ref
) -> None:
    job = _Job(window, schedule, *refs)
    pl.when(job.steps > 0)(lambda: run(job))


class _Job(WholeTile):
    """Visits the listed blocks, and then the gathered columns."""

    def __init__(
        self,
        window: int | None,
        schedule: Schedule,
        queries: Ref,
        pages: Ref,
        table: Ref,
        span: Ref,
        blocks: Ref,
        block_counts: Ref,
        columns: Ref,
        column_steps: Ref,
        column_words: Ref,
        output: Ref,
    ) -> None:
        # Later queries have more keys, so they start first.
        wanted = queries.shape[0] - 1 - lax.axis_index("tile") * schedule.teams - schedule.team
        head, tile = lax.axis_index("head"), jnp.maximum(wanted, 0)
        own = pl.ds(head * pages.shape[4], pages.shape[4])
        self.queries, self.output = queries.at[tile, :, own], output.at[tile, :, own]
        self._window, self._pages, self._table = window, pages, table
        self._kv_head = lax.div(head, blocks.shape[0] // pages.shape[1])
        self._first, self._end = span[0] + tile * BLOCK, span[1]
        self._blocks, self._block_count = blocks.at[head, tile], block_counts[head, tile]
        self._columns, self._words = columns.at[head], column_words.at[head, tile]
        self.steps = jnp.where(wanted < 0, 0, self._block_count + column_steps[head, tile])

    def load(self, step: Array, half: int, stage: Ref, barrier: Ref | None) -> None:
        def block() -> None:
            where = self._kv_head, self._key(step), self._end
            load_pages(self._pages, self._table, *where, half, stage, barrier)

        def columns() -> None:
            # As many copies as a block takes, which is what the barrier counts.
            size = min(self._pages.shape[3], BLOCK)
            for offset in range(0, BLOCK, size):
                rows = pl.ds((step - self._block_count) * BLOCK + offset, size)
                start_copy(self._columns.at[half, rows], stage.at[pl.ds(offset, size)], barrier)

        lax.cond(step < self._block_count, block, columns)

    def written(self, step: Array) -> tuple[Array, Array]:
        # The last block is the queries' own, and only it can reach past the end.
        end = jnp.where(step == self._block_count - 1, self._end - self._first, BLOCK)
        if self._window is None:
            return jnp.int32(0), end
        return self._first - self._window + 1 - self._key(step), end

    def mask(self, step: Array, scores: Array, first_row: Array | int) -> Array:
        def columns() -> Array:
            word, slot = 2 * (step - self._block_count), iota(scores.shape, 1)
            words = jnp.where(slot < WORD, self._words[word], self._words[word + 1])
            return jnp.where((words >> (slot & (WORD - 1))) & 1 == 1, scores, HIDDEN)

        def block() -> Array:
            return hide_unseen(scores, self._first - self._key(step), 1, self._window)

        if self._window is not None:
            return lax.cond(step < self._block_count, block, columns)
        # Most blocks need no mask, and can skip reading their place in the list.
        return lax.cond(
            step < self._block_count - 1,
            lambda: scores,
            lambda: lax.cond(step < self._block_count, block, columns),
        )

    def _key(self, step: Array) -> Array:
        """Among the columns, this is the last block's."""
        return self._blocks[jnp.minimum(step, self._block_count - 1)] * BLOCK
