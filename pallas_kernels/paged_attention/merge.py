"""The kernel that merges the partial results of split tiles into the output, in place.

It visits only the tiles that the plan split, so a step without any pays only for the launch.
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
from pallas_kernels.gpu.sinks import share_of_keys
from pallas_kernels.options import MASKED, Backend
from pallas_kernels.paged_attention.fold import fold_lse, fold_output
from pallas_kernels.paged_attention.plan import Merges, Plan, PlanShape
from pallas_kernels.paged_attention.rows import DROPPED, TileRows
from pallas_kernels.utils import cdiv

# A thread block merges one chunk at a time: 16 runs of 32 columns, four columns to a thread.
RUNS = 16
RUN = 32
VECTOR = 4
# The loads of this many splits are in flight together, which hides their latency.
UNROLL = 8


def merge_splits(
    shape: PlanShape,
    plan: Plan,
    partials: Array,
    sinks: Array | None,
    output: Array,
    backend: Backend,
) -> Array:
    """Return `output`, [tokens * heads, value_size], with the rows of split tiles filled in."""
    num_chunks = cdiv(shape.tile_rows * output.shape[1], RUNS * RUN)
    max_jobs = num_chunks * shape.max_split_tiles * shape.num_kv_heads
    num_thread_blocks = min(max_jobs, current_gpu().blocks_to_fill)
    merged = jax.new_ref(output)
    launch(
        partial(_kernel, shape, num_chunks, num_thread_blocks),
        (plan.num_merges, plan.merges, partials, sinks, merged),
        interpret=backend == "interpret",
        out_type=(),
        grid=(num_thread_blocks,),
        grid_names=("block",),
        kernel_name="merge_splits",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )
    return jax.freeze(merged)


def _kernel(
    shape: PlanShape,
    num_chunks: int,
    num_thread_blocks: int,
    num_merges: Ref,
    merges: Merges,
    partials: Ref,
    sinks: Ref | None,
    output: Ref,
) -> None:
    jobs_per_chunk = num_merges[0] * shape.num_kv_heads

    # Chunks change slowest, so that the one live chunk of each decode row has a block of its own.
    @pl.loop(lax.axis_index("block"), num_chunks * jobs_per_chunk, step=num_thread_blocks)
    def _(job: Array) -> None:
        chunk = lax.div(job, jobs_per_chunk)
        tile = lax.div(lax.rem(job, jobs_per_chunk), shape.num_kv_heads)
        head = lax.rem(job, shape.num_kv_heads)
        rows = TileRows(shape, head, merges.query_row[tile], merges.num_rows[tile])

        @pl.when(chunk * RUNS * RUN < rows.num_rows * output.shape[1])
        def _() -> None:
            first_partial = merges.first_partial[tile]
            num_partials = merges.num_partials[tile]
            _merge_chunk(rows, chunk, first_partial, num_partials, partials, sinks, output)


def _merge_chunk(
    rows: TileRows,
    chunk: Array,
    first_partial: Array,
    num_partials: Array,
    partials: Ref,
    sinks: Ref | None,
    output: Ref,
) -> None:
    """Average the splits' outputs, each weighted by its softmax sum."""
    value_size = output.shape[1]
    layout = plgpu.Layout.WG_STRIDED((RUNS, RUN), vec_size=VECTOR)
    run = chunk * RUNS + plgpu.broadcasted_iota(jnp.int32, (RUNS, RUN), 0, layout=layout)
    column_in_run = plgpu.broadcasted_iota(jnp.int32, (RUNS, RUN), 1, layout=layout)
    row = lax.div(run, value_size // RUN)
    column = lax.rem(run, value_size // RUN) * RUN + column_in_run
    lse_column = value_size + (column_in_run & (VECTOR - 1))
    read_row = jnp.minimum(row, rows.num_rows - 1)

    def load_splits(iteration: Array) -> list[tuple[Array, Array]]:
        loaded = []
        for offset in range(UNROLL):
            split = iteration * UNROLL + offset
            # Past the last split, that one is read again and given no weight.
            row_index = rows.partial_row_index(
                rows.nth_partial(first_partial, jnp.minimum(split, num_partials - 1)), read_row
            )
            lse = indexed.gather(partials, row_index, lse_column, layout)
            lse += jnp.where(split < num_partials, 0.0, -jnp.inf)
            loaded.append((lse, indexed.gather(partials, row_index, column, layout)))
        return loaded

    def add_splits(
        iteration: Array, carry: tuple[Array, Array, Array]
    ) -> tuple[Array, Array, Array]:
        row_max, row_sum, acc = carry
        for lse, values in load_splits(iteration):
            new_max = jnp.maximum(row_max, lse)
            rescale = jnp.exp2(row_max - new_max)
            weight = jnp.exp2(lse - new_max)
            row_sum = row_sum * rescale + weight
            acc = acc * rescale + values * weight
            row_max = new_max
        return row_max, row_sum, acc

    def fold_segments(iteration: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        running_lse, running = carry
        for lse, values in load_splits(iteration):
            running_lse, running_weight, weight = fold_lse(running_lse, lse)
            running = fold_output(running, running_weight, values, weight, layout)
        return running_lse, running

    zero = plgpu.layout_cast(jnp.zeros((RUNS, RUN), jnp.float32), layout)
    num_iterations = lax.div(num_partials + UNROLL - 1, UNROLL)
    if rows.shape.segments:
        lse, merged = lax.fori_loop(0, num_iterations, fold_segments, (zero - jnp.inf, zero))
    else:
        initial = zero + MASKED, zero, zero
        row_max, row_sum, acc = lax.fori_loop(0, num_iterations, add_splits, initial)
        lse = row_max + jnp.log2(row_sum)
        merged = acc / row_sum
    if sinks is not None:
        merged *= share_of_keys(indexed.look_up(sinks, rows.query_head(row), layout), lse, layout)
    row_indices = jnp.where(row < rows.num_rows, rows.row_index(row), DROPPED)
    indexed.scatter(output, row_indices, column, merged.astype(output.dtype), layout)
