"""The kernel that merges the partial results of split tiles into the output, in place.

Its work follows the tiles that the plan did split, so a step without any pays only for the launch.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import indexed
from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.options import MASKED, Backend
from pallas_kernels.paged_attention.plan import Merges, Plan, PlanShape
from pallas_kernels.paged_attention.rows import DROPPED, TileRows
from pallas_kernels.paged_attention.tiles import cdiv

# A thread block merges a chunk of 16 runs of 32 columns at a time, and each thread has four.
RUNS = 16
RUN = 32
VECTOR = 4
# The loads of this many splits are in flight together, which hides their latency.
UNROLL = 8


def merge_splits(
    shape: PlanShape, plan: Plan, partials: Array, output: Array, backend: Backend
) -> Array:
    num_chunks = cdiv(shape.tile_rows * output.shape[1], RUNS * RUN)
    most_jobs = num_chunks * shape.max_split_tiles * shape.kv_heads
    thread_blocks = min(most_jobs, current_gpu().blocks_to_fill)
    merged = jax.new_ref(output)
    launch(
        partial(_kernel, shape, num_chunks, thread_blocks),
        (plan.num_merges, plan.merges, partials, merged),
        interpret=backend == "interpret",
        out_type=(),
        grid=(thread_blocks,),
        grid_names=("block",),
        kernel_name="merge_splits",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )
    return jax.freeze(merged)


def _kernel(
    shape: PlanShape,
    num_chunks: int,
    thread_blocks: int,
    num_merges: Ref,
    merges: Merges,
    partials: Ref,
    output: Ref,
) -> None:
    jobs_per_chunk = num_merges[0] * shape.kv_heads

    # Chunks change slowest, so that the one live chunk of each decode row has a block of its own.
    @pl.loop(lax.axis_index("block"), num_chunks * jobs_per_chunk, step=thread_blocks)
    def _(job: Array) -> None:
        chunk = lax.div(job, jobs_per_chunk)
        tile = lax.div(lax.rem(job, jobs_per_chunk), shape.kv_heads)
        head = lax.rem(job, shape.kv_heads)
        rows = TileRows(shape, head, merges.query_row[tile], merges.num_rows[tile])

        @pl.when(chunk * RUNS * RUN < rows.num_rows * output.shape[1])
        def _() -> None:
            splits = merges.first_partial[tile], merges.num_partials[tile]
            _merge_chunk(rows, chunk, *splits, partials, output)


def _merge_chunk(
    rows: TileRows,
    chunk: Array,
    first_partial: Array,
    num_partials: Array,
    partials: Ref,
    output: Ref,
) -> None:
    """Averages the splits' outputs, each weighted by its softmax sum."""
    head_size = output.shape[1]
    layout = plgpu.Layout.WG_STRIDED((RUNS, RUN), vec_size=VECTOR)
    run = chunk * RUNS + plgpu.broadcasted_iota(jnp.int32, (RUNS, RUN), 0, layout=layout)
    within = plgpu.broadcasted_iota(jnp.int32, (RUNS, RUN), 1, layout=layout)
    row = lax.div(run, head_size // RUN)
    column = lax.rem(run, head_size // RUN) * RUN + within
    log_sum_column = head_size + (within & (VECTOR - 1))
    read_row = jnp.minimum(row, rows.num_rows - 1)

    def add_splits(turn: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row_max, row_sum, acc = carry
        loaded = []
        for offset in range(UNROLL):
            split = turn * UNROLL + offset
            # Past the last split, that one is read again and given no weight.
            place = rows.partial_place(
                first_partial + jnp.minimum(split, num_partials - 1), read_row
            )
            log_sum = indexed.gather(partials, place, log_sum_column, layout)
            log_sum += jnp.where(split < num_partials, 0.0, -jnp.inf)
            loaded.append((log_sum, indexed.gather(partials, place, column, layout)))
        for log_sum, values in loaded:
            new_max = jnp.maximum(row_max, log_sum)
            decay = jnp.exp2(row_max - new_max)
            weight = jnp.exp2(log_sum - new_max)
            row_sum = row_sum * decay + weight
            acc = acc * decay + values * weight
            row_max = new_max
        return row_max, row_sum, acc

    zero = plgpu.layout_cast(jnp.zeros((RUNS, RUN), jnp.float32), layout)
    turns = lax.div(num_partials + UNROLL - 1, UNROLL)
    _, row_sum, acc = lax.fori_loop(0, turns, add_splits, (zero + MASKED, zero, zero))
    places = jnp.where(row < rows.num_rows, rows.place(row), DROPPED)
    indexed.scatter(output, places, column, (acc / row_sum).astype(output.dtype), layout)
