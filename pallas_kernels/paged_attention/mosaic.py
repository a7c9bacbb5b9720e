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
from pallas_kernels.gpu.tuning import Schedule, Tuning, WideSchedules, current_tuning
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
    sinks: Array | None,
    options: AttentionOptions,
    backend: Backend,
) -> Array:
    schedule, shape = configure(queries.shape, pages.shape, page_table.shape, options)
    return _attend(
        schedule, shape, queries, pages, page_table, lengths, query_starts, sinks, options, backend
    )


def decode(
    queries: Array,
    pages: Array,
    page_table: Array,
    lengths: Array,
    sinks: Array | None,
    options: AttentionOptions,
    backend: Backend,
    splits: int | None,
) -> Array:
    schedule, shape = configure(queries.shape, pages.shape, page_table.shape, options, splits)
    num_sequences, num_tokens, _, _ = queries.shape
    query_starts = jnp.arange(num_sequences + 1) * num_tokens
    return _attend(
        schedule, shape, queries, pages, page_table, lengths, query_starts, sinks, options, backend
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

    is_prefill = len(queries_shape) == 3
    if head_size > 128:
        schedule = _wide_schedule(tuning.wide, is_prefill, head_size, options)
        blocks_per_multiprocessor = tuning.wide.blocks
    else:
        schedule, blocks_per_multiprocessor = _schedule(
            tuning, is_prefill, head_size, page_size, options
        )

    if is_prefill:
        tile_rows = schedule.tile_rows
        num_tiles = max_tiles(num_tokens * group_size, min(num_sequences, num_tokens), tile_rows)
    else:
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
        max_splits=max_splits,
        tuning=tuning,
        jobs_per_head=schedule.jobs_per_head,
    )
    if options.batch_invariant:
        shape = _with_segments(shape, max_keys, math.prod(queries_shape[:-1]))
    return schedule, shape


def _schedule(
    tuning: Tuning, is_prefill: bool, head_size: int, page_size: int, options: AttentionOptions
) -> tuple[Schedule, int]:
    """Return the schedule for heads of up to 128, and the thread blocks for each multiprocessor."""

    def fit_to_pages(schedule: Schedule) -> Schedule:
        straddles_pages = page_size > schedule.block_keys and page_size % schedule.block_keys
        return schedule._replace(block_keys=64) if straddles_pages else schedule

    prefill = fit_to_pages(tuning.prefill)
    decode = fit_to_pages(tuning.decode)
    if is_prefill:
        return prefill, tuning.prefill_blocks
    if not options.batch_invariant or decode.block_keys == prefill.block_keys:
        return decode, tuning.decode_blocks
    # With heads of 128, prefill's stages take as much shared memory here as they do in prefill.
    blocks = tuning.prefill_blocks if head_size == 128 else tuning.decode_blocks
    return decode._replace(block_keys=prefill.block_keys), blocks


def _wide_schedule(
    wide: WideSchedules, is_prefill: bool, head_size: int, options: AttentionOptions
) -> Schedule:
    if options.value_size:
        return wide.latent
    if head_size == 512:
        return wide.head_512
    return wide.prefill if is_prefill else wide.decode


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
    sinks: Array | None,
    options: AttentionOptions,
    backend: Backend,
) -> Array:
    # Layers with the same window make the same plan, and XLA keeps one of them.
    with jax.named_scope("attention_plan"):
        plan = make_plan(shape, lengths, query_starts)

    head_size = queries.shape[-1]
    rows = queries.reshape(-1, head_size)
    value_size = options.value_size or head_size
    outputs = {"output": jax.ShapeDtypeStruct((len(rows), value_size), rows.dtype)}
    if shape.max_partials:
        partials_shape = shape.partial_rows * shape.num_kv_heads, value_size + LSE_COLUMNS
        outputs["partials"] = jax.ShapeDtypeStruct(partials_shape, "float32")
    if shape.segments:
        running_shape = shape.thread_blocks, shape.tile_rows, value_size
        outputs["running"] = jax.ShapeDtypeStruct(running_shape, "float32")

    def for_each_job(run: Callable[[AttentionJob], None], *refs: Ref) -> None:
        output_refs = dict(zip(outputs, refs[-len(outputs) :], strict=True))
        _for_each_job(schedule, shape, run, KernelRefs(*refs[: -len(outputs)], **output_refs))

    with jax.named_scope("attention_kernel"):
        output, *scratch = attend(
            for_each_job,
            (rows, pages, page_table, plan.num_items, plan.items, sinks),
            list(outputs.values()),
            {"block": shape.thread_blocks},
            pages=pages,
            schedule=schedule,
            options=options,
            backend=backend,
        )
    if shape.max_partials:
        with jax.named_scope("attention_merge"):
            output = merge_splits(shape, plan, scratch[0], sinks, output, backend)
    return output.reshape(*queries.shape[:-1], value_size)


def _for_each_job(
    schedule: Schedule, shape: PlanShape, run: Callable[[AttentionJob], None], refs: KernelRefs
) -> None:
    """Call `run` on each job that the plan assigns to the running thread block."""
    job_class = InvariantAttentionJob if shape.segments else PagedAttentionJob
    num_jobs = refs.num_items[0] * shape.jobs_per_item
    part_columns = refs.output.shape[1] // schedule.value_parts
    block = lax.axis_index("block")
    num_full_turns = lax.div(num_jobs, shape.thread_blocks)
    has_one_more = job_for_turn(num_full_turns, block, shape.thread_blocks) < num_jobs

    @pl.loop(0, num_full_turns + has_one_more.astype(jnp.int32))
    def _(turn: Array) -> None:
        job, part = schedule.head_and_part(job_for_turn(turn, block, shape.thread_blocks))
        run(job_class(shape, refs, job, part * part_columns))
