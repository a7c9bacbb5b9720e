"""Prefill and decode as jobs for the GPU kernel: each thread block runs its share of a plan."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.attention import attend
from pallas_kernels.gpu.attention_job import AttentionJob
from pallas_kernels.gpu.layouts import ROWS, Ref
from pallas_kernels.gpu.tuning import Schedule, current_tuning
from pallas_kernels.options import AttentionOptions, Backend
from pallas_kernels.paged_attention.jobs import InvariantAttentionJob, KernelRefs, PagedAttentionJob
from pallas_kernels.paged_attention.merge import merge_splits
from pallas_kernels.paged_attention.plan import (
    PlanShape,
    job_for_turn,
    make_plan,
)
from pallas_kernels.paged_attention.rows import LSE_COLUMNS
from pallas_kernels.paged_attention.segments import Segments
from pallas_kernels.utils import cdiv, max_tiles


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
        blocks_per_multiprocessor = tuning.decode_blocks
        prefill_keys = fit_to_shapes(tuning.prefill).block_keys
        if options.batch_invariant and schedule.block_keys != prefill_keys:
            schedule = schedule._replace(block_keys=prefill_keys)
            if head_size == 128:  # Prefill's stages then take as much shared memory as in prefill.
                blocks_per_multiprocessor = tuning.prefill_blocks
        tile_rows = min(ROWS, num_tokens * group_size)
        num_tiles = num_sequences * cdiv(num_tokens * group_size, tile_rows)

    max_keys = max_pages * page_size
    if options.window is not None:
        max_keys = min(max_keys, options.window + tile_rows + schedule.block_keys)
    max_splits = min(max_splits or tuning.max_splits, cdiv(max_keys, tuning.min_split_keys))
    shape = PlanShape(
        num_tiles=num_tiles,
        tile_rows=tile_rows,
        group_size=group_size,
        num_kv_heads=num_kv_heads,
        block_keys=schedule.block_keys,
        window=options.window,
        resident_blocks=blocks_per_multiprocessor * current_gpu().multiprocessors,
        # The loop over jobs takes registers, which a wider head would have to spill.
        is_persistent=head_size <= 128,
        max_splits=max_splits,
        tuning=tuning,
    )
    if options.batch_invariant:
        shape = _with_segments(shape, max_keys, math.prod(queries_shape[:-1]))
    return schedule, shape


def _with_segments(shape: PlanShape, max_keys: int, num_rows: int) -> PlanShape:
    """Allow splits only between segments, and make room for a partial result of each."""
    segments = Segments.from_tuning(shape.tuning, shape.block_keys, shape.window)
    max_blocks = cdiv(max_keys, shape.block_keys)
    partial_rows = min(num_rows * segments.max_touched(max_blocks), shape.tuning.max_partial_rows)
    return shape._replace(
        segments=segments,
        max_splits=min(shape.max_splits, cdiv(max_blocks, segments.first_length)),
        segment_partial_rows=partial_rows // shape.num_kv_heads,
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
    outputs = {"output": jax.ShapeDtypeStruct(rows.shape, rows.dtype)}
    if shape.max_partials:
        partials_shape = shape.partial_rows * shape.num_kv_heads, head_size + LSE_COLUMNS
        outputs["partials"] = jax.ShapeDtypeStruct(partials_shape, "float32")
    if shape.segments:
        running_shape = shape.thread_blocks, shape.tile_rows, head_size
        outputs["running"] = jax.ShapeDtypeStruct(running_shape, "float32")

    def for_each_job(run: Callable[[AttentionJob], None], *refs: Ref) -> None:
        output_refs = dict(zip(outputs, refs[-len(outputs) :], strict=True))
        _for_each_job(shape, run, KernelRefs(*refs[: -len(outputs)], **output_refs))

    with jax.named_scope("attention_kernel"):
        output, *scratch = attend(
            for_each_job,
            (rows, pages, page_table, plan.num_items, plan.items),
            list(outputs.values()),
            {"block": shape.thread_blocks},
            pages=pages,
            schedule=schedule,
            options=options,
            backend=backend,
        )
    if shape.max_partials:
        with jax.named_scope("attention_merge"):
            output = merge_splits(shape, plan, scratch[0], output, backend)
    return output.reshape(queries.shape)


def _for_each_job(shape: PlanShape, run: Callable[[AttentionJob], None], refs: KernelRefs) -> None:
    """Call `run` on each job that the plan assigns to the running thread block."""
    job_class = InvariantAttentionJob if shape.segments else PagedAttentionJob
    num_jobs = refs.num_items[0] * shape.num_kv_heads
    block = lax.axis_index("block")
    if not shape.is_persistent:
        pl.when(block < num_jobs)(lambda: run(job_class(shape, refs, block)))
        return
    num_full_turns = lax.div(num_jobs, shape.thread_blocks)
    has_one_more = job_for_turn(num_full_turns, block, shape.thread_blocks) < num_jobs

    @pl.loop(0, num_full_turns + has_one_more.astype(jnp.int32))
    def _(turn: Array) -> None:
        run(job_class(shape, refs, job_for_turn(turn, block, shape.thread_blocks)))
