"""Sparse attention as a job for the GPU kernel: one head's block of queries at a time."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu.attention import attend
from pallas_kernels.gpu.attention_job import (
    AttentionJob,
    ContiguousTileIO,
    load_pages,
    stage_columns,
)
from pallas_kernels.gpu.copies import start_copy
from pallas_kernels.gpu.layouts import Ref, iota
from pallas_kernels.gpu.softmax import MASKED_SCORE, apply_causal_mask
from pallas_kernels.gpu.tuning import Schedule, current_tuning
from pallas_kernels.options import AttentionOptions, Backend
from pallas_kernels.paged_attention.pages import plane_of
from pallas_kernels.sparse_attention.index import (
    BLOCK,
    Span,
    SparseIndex,
    column_counts,
    gather_columns,
    listed_blocks,
)
from pallas_kernels.utils import cdiv

WORD = 32  # the bits in each word of a packed column mask


def attend_segment(
    queries: Array,
    pages: Array,
    page_table: Array,
    span: Span,
    index: SparseIndex,
    sinks: Array | None,
    options: AttentionOptions,
    backend: Backend,
) -> Array:
    num_heads, num_query_blocks, _ = index.blocks.shape
    bits = index.column_mask.reshape(num_heads, num_query_blocks, -1, WORD).astype(jnp.int32)
    tiled = queries.reshape(num_query_blocks, BLOCK, -1)
    tuning = current_tuning()
    schedule = {256: tuning.wide.sparse, 512: tuning.wide.head_512}.get(
        pages.shape[4], tuning.sparse
    )
    (output,) = attend(
        partial(_run_job, options.window, schedule),
        (
            tiled,
            pages,
            page_table,
            jnp.stack(span),
            *listed_blocks(index),
            gather_columns(index, pages, page_table),
            cdiv(column_counts(index), schedule.block_keys),
            (bits << jnp.arange(WORD)).sum(axis=3),
            sinks,
        ),
        [jax.ShapeDtypeStruct(tiled.shape, tiled.dtype)],
        {
            "head": num_heads * schedule.jobs_per_head,
            "tile": pl.cdiv(num_query_blocks, schedule.teams),
        },
        pages=pages,
        schedule=schedule,
        options=options,
        backend=backend,
    )
    return output.reshape(queries.shape)


def _run_job(
    window: int | None, schedule: Schedule, run: Callable[[AttentionJob], None], *refs: Ref
) -> None:
    job = _SparseAttentionJob(window, schedule, *refs)
    pl.when(job.num_steps > 0)(lambda: run(job))


class _SparseAttentionJob(ContiguousTileIO):
    """One head's block of queries. It visits the listed blocks, then the gathered columns.

    A listed block takes one step, or several if the schedule takes fewer keys at a time.
    """

    def __init__(
        self,
        window: int | None,
        schedule: Schedule,
        queries: Ref,
        pages: Ref,
        page_table: Ref,
        span: Ref,
        blocks: Ref,
        block_counts: Ref,
        columns: Ref,
        column_steps: Ref,
        column_words: Ref,
        sinks: Ref | None,
        output: Ref,
    ) -> None:
        # Later queries have more keys, so they start first.
        query_block = queries.shape[0] - 1 - lax.axis_index("tile") * schedule.teams - schedule.team
        head, part = schedule.head_and_part(lax.axis_index("head"))
        tile = jnp.maximum(query_block, 0)
        head_size = pages.shape[4]
        part_columns = head_size // schedule.value_parts
        self.first_column = part * part_columns
        self.queries = queries.at[tile, :, pl.ds(head * head_size, head_size)]
        self.output = output.at[tile, :, pl.ds(head * head_size + self.first_column, part_columns)]
        self.sink = None if sinks is None else sinks[head]
        self._step_keys = schedule.block_keys
        self._steps_per_block = BLOCK // schedule.block_keys
        self._window = window
        self._pages = pages
        self._page_table = page_table
        self._kv_head = lax.div(head, blocks.shape[0] // pages.shape[1])
        self._first_query = span[0] + tile * BLOCK
        self._end = span[1]
        self._blocks = blocks.at[head, tile]
        self._num_blocks = block_counts[head, tile]
        self._block_steps = self._num_blocks * self._steps_per_block
        self._columns = columns.at[head]
        self._words = column_words.at[head, tile]
        self.num_steps = jnp.where(query_block < 0, 0, self._block_steps + column_steps[head, tile])

    def load_kv(self, step: Array, k_or_v: int, stage: Ref, barrier: Ref | None) -> None:
        def block() -> None:
            first_key = self._first_key(step)
            load_pages(
                self._pages,
                self._page_table,
                self._kv_head,
                first_key,
                self._end,
                k_or_v,
                stage,
                barrier,
                self.first_column,
            )

        def columns() -> None:
            # This starts as many copies as a block does, since the barrier counts them.
            copy_size = min(self._pages.shape[3], self._step_keys)
            first_row = (step - self._block_steps) * self._step_keys
            wanted = stage_columns(k_or_v, stage, self._pages.shape[4], self.first_column)
            plane = plane_of(k_or_v, self._pages.shape[2])
            for offset in range(0, self._step_keys, copy_size):
                source = self._columns.at[plane, pl.ds(first_row + offset, copy_size), wanted]
                start_copy(source, stage.at[pl.ds(offset, copy_size)], barrier)

        lax.cond(step < self._block_steps, block, columns)

    def written_range(self, step: Array) -> tuple[Array, Array]:
        # The last block is the diagonal one, and only it can reach past the end.
        is_diagonal = lax.div(step, self._steps_per_block) == self._num_blocks - 1
        keys_left = self._end - self._first_query - self._offset_in_block(step)
        end = jnp.where(is_diagonal, keys_left, self._step_keys)
        if self._window is None:
            return jnp.int32(0), end
        return self._first_query - self._window + 1 - self._first_key(step), end

    def mask(self, step: Array, scores: Array, first_row: Array | int) -> Array:
        def columns() -> Array:
            words_per_step = self._step_keys // WORD  # one or two
            first_word = words_per_step * (step - self._block_steps)
            last_word = first_word + words_per_step - 1
            slot = iota(scores.shape, 1)
            words = jnp.where(slot < WORD, self._words[first_word], self._words[last_word])
            return jnp.where((words >> (slot & (WORD - 1))) & 1 == 1, scores, MASKED_SCORE)

        def block() -> Array:
            return apply_causal_mask(
                scores, self._first_query - self._first_key(step), 1, self._window
            )

        if self._window is not None:
            return lax.cond(step < self._block_steps, block, columns)
        # Most blocks need no mask, and can skip reading their place in the list.
        return lax.cond(
            step < self._block_steps - self._steps_per_block,
            lambda: scores,
            lambda: lax.cond(step < self._block_steps, block, columns),
        )

    def _first_key(self, step: Array) -> Array:
        """Return a step's first key. For a step among the columns, it is the last block's."""
        step = jnp.minimum(step, self._block_steps - 1)
        block = self._blocks[lax.div(step, self._steps_per_block)]
        return block * BLOCK + self._offset_in_block(step)

    def _offset_in_block(self, step: Array) -> Array:
        return lax.rem(step, self._steps_per_block) * self._step_keys
