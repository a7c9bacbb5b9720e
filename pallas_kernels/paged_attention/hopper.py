"""The Hopper attention kernel: TMA loads from a page table, wgmma, an exp2 online softmax.

A block attends one tile of query rows, for one KV head, to one run of key blocks. The query heads
that share the KV head are folded into the rows: a sequence's row r is at position r // group.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.interpreter import launch
from pallas_kernels.paged_attention.options import MASKED, AttentionOptions, Backend

TILE_ROWS = 64  # wgmma's height
BLOCK_KEYS = 64  # the least that wgmma contracts over in P.V
STAGES = 2
LOG2_E = math.log2(math.e)

Ref = Any
Softmax = tuple[Array, Array, Array]  # weighted values, peak score, mass


class Work(NamedTuple):
    sequence: Array  # [tiles] row of the page table
    first_row: Array  # [tiles] counted from the sequence's position 0
    begin: Array  # [tiles] the first key that any row of the tile sees
    end: Array  # [tiles] one past the last
    first_blocks: Array  # [tiles, splits]
    block_counts: Array  # [tiles, splits]; with 0, the block writes nothing


class Scratch(NamedTuple):
    queries: Ref
    keys: Ref
    values: Ref
    output: Ref
    log_mass: Ref
    queries_ready: Ref
    stage_ready: Ref


def attend_tiles(
    queries: Array,
    pages: Array,
    page_table: Array,
    work: Work,
    group: int,
    options: AttentionOptions,
    backend: Backend,
) -> tuple[Array, Array]:
    """Attends [tiles, kv_heads, rows, head_size] queries, where rows is a multiple of 8 up to 64.

    Returns each split's output, [tiles, kv_heads, splits, rows, head_size], and the base-2 log of
    its softmax mass, [tiles, kv_heads, splits, 64].
    """
    tiles, kv_heads, rows, head_size = queries.shape
    splits = work.first_blocks.shape[1]
    page_size = pages.shape[3]
    copy_keys = min(page_size, BLOCK_KEYS)
    copies = BLOCK_KEYS // copy_keys

    def kernel(*refs: Ref) -> None:
        query_ref, page_ref, table_ref, *work_refs, output_ref, log_mass_ref = refs[:-7]
        plan, smem = Work(*work_refs), Scratch(*refs[-7:])
        tile, head, split = (lax.axis_index(name) for name in ("tile", "head", "split"))
        block_count = plan.block_counts[tile, split]

        @pl.when(block_count > 0)
        def _() -> None:
            sequence, first_row = plan.sequence[tile], plan.first_row[tile]
            begin, end = plan.begin[tile], plan.end[tile]
            first_key = plan.first_blocks[tile, split] * BLOCK_KEYS

            def fetch(step: Array | int, stage: Array | int) -> None:
                @pl.when(step < block_count)
                def _() -> None:
                    for copy in range(copies):
                        key = first_key + step * BLOCK_KEYS + copy * copy_keys
                        page = table_ref[sequence, lax.div(jnp.minimum(key, end - 1), page_size)]
                        part = lax.rem(lax.div(key, copy_keys), page_size // copy_keys)
                        for half, buffer in enumerate((smem.keys, smem.values)):
                            plgpu.copy_gmem_to_smem(
                                page_ref.at[page, head, half, pl.ds(part * copy_keys, copy_keys)],
                                buffer.at[stage, pl.ds(copy * copy_keys, copy_keys)],
                                smem.stage_ready.at[stage],
                            )

            def visit(step: Array, softmax: Softmax) -> Softmax:
                stage, key = lax.rem(step, STAGES), first_key + step * BLOCK_KEYS
                plgpu.barrier_wait(smem.stage_ready.at[stage])
                _clear_unused(smem.values.at[stage], begin - key, end - key)
                scores = _scores(smem.queries, smem.keys.at[stage], options)
                scores = _mask(scores, first_row - key * group, group, options.window)
                softmax = _accumulate(softmax, scores, smem.values.at[stage])
                # Reading an accumulator waits for its wgmma, so nothing still uses this stage.
                fetch(step + STAGES, stage)
                return softmax

            used_rows = pl.ds(0, rows)
            plgpu.copy_gmem_to_smem(
                query_ref.at[tile, head], smem.queries.at[used_rows], smem.queries_ready
            )
            for stage in range(STAGES):
                fetch(stage, stage)
            plgpu.barrier_wait(smem.queries_ready)
            total, peak, mass = lax.fori_loop(0, block_count, visit, _empty_softmax(head_size))

            smem.output[...] = (total / _per_row(mass, total)).astype(queries.dtype)
            smem.log_mass[...] = peak + jnp.log2(mass)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem.output.at[used_rows], output_ref.at[tile, head, split])
            plgpu.copy_smem_to_gmem(smem.log_mass, log_mass_ref.at[tile, head, split])
            plgpu.wait_smem_to_gmem(0)

    stages = _swizzled((STAGES, BLOCK_KEYS, head_size), pages.dtype)
    return launch(
        kernel,
        (queries, pages, page_table, *work),
        interpret=backend == "interpret",
        out_type=(
            jax.ShapeDtypeStruct((tiles, kv_heads, splits, rows, head_size), queries.dtype),
            jax.ShapeDtypeStruct((tiles, kv_heads, splits, TILE_ROWS), jnp.float32),
        ),
        scratch_types=list(
            Scratch(
                queries=_swizzled((TILE_ROWS, head_size), queries.dtype),
                keys=stages,
                values=stages,
                output=_swizzled((TILE_ROWS, head_size), queries.dtype),
                log_mass=plgpu.SMEM((TILE_ROWS,), jnp.float32),
                queries_ready=plgpu.Barrier(),
                stage_ready=plgpu.Barrier(num_arrivals=2 * copies, num_barriers=STAGES),
            )
        ),
        grid=(kv_heads, splits, tiles),
        grid_names=("head", "split", "tile"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )


def _swizzled(shape: tuple[int, ...], dtype: jnp.dtype) -> Ref:
    swizzle = math.gcd(128, shape[-1] * dtype.itemsize)
    tiling = plgpu.TilingTransform((8, swizzle // dtype.itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))  # type: ignore[abstract]


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _per_row(vector: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(vector, like.shape, [0])


def _empty_softmax(head_size: int) -> Softmax:
    def per_row(value: float) -> Array:
        return plgpu.layout_cast(
            jnp.full((TILE_ROWS,), value, jnp.float32), plgpu.Layout.WGMMA.reduce(1)
        )

    total = plgpu.layout_cast(jnp.zeros((TILE_ROWS, head_size), jnp.float32), plgpu.Layout.WGMMA)
    return total, per_row(MASKED), per_row(0)


def _clear_unused(values: Ref, begin: Array, end: Array) -> None:
    """Zeroes the rows outside [begin, end): they may hold NaN, which a zero weight keeps."""

    @pl.when((begin > 0) | (end < BLOCK_KEYS))
    def _() -> None:
        # A strip at a time, since registers are scarce beside a wide accumulator.
        width = math.gcd(64, values.shape[1])
        row = _iota((BLOCK_KEYS, width), 0)
        for column in range(0, values.shape[1], width):
            strip = values[:, column : column + width]
            kept = jnp.where((row >= begin) & (row < end), strip, jnp.zeros_like(strip))
            values[:, column : column + width] = kept
        plgpu.commit_smem()


def _scores(queries: Ref, keys: Ref, options: AttentionOptions) -> Array:
    """Scores in units of log 2."""

    def multiply(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
        return accumulator[...]

    products = pl.run_scoped(multiply, plgpu.ACC((TILE_ROWS, BLOCK_KEYS), jnp.float32))
    if options.soft_cap is None:
        return products * (options.scale * LOG2_E)
    # tanh through exp2: the GPU's own tanh has 11 good bits, and the cap multiplies its error.
    growth = jnp.exp2(products * (2 * LOG2_E * options.scale / options.soft_cap))
    return (1 - 2 / (growth + 1)) * (options.soft_cap * LOG2_E)


def _mask(scores: Array, lead: Array, group: int, window: int | None) -> Array:
    """`lead` is how many rows the tile's first row lies past the block's first key."""
    all_visible = lead >= (BLOCK_KEYS - 1) * group
    if window is not None:
        all_visible &= lead + TILE_ROWS <= window * group

    def masked() -> Array:
        distance = lead + _iota(scores.shape, 0) - _iota(scores.shape, 1) * group
        visible = distance >= 0
        if window is not None:
            visible &= distance < window * group
        return jnp.where(visible, scores, MASKED)

    return lax.cond(all_visible, lambda: scores, masked)


def _accumulate(softmax: Softmax, scores: Array, values: Ref) -> Softmax:
    total, peak, mass = softmax
    new_peak = jnp.maximum(peak, scores.max(axis=1))
    decay = jnp.exp2(peak - new_peak)
    weights = jnp.exp2(scores - _per_row(new_peak, scores))
    mass = mass * decay + weights.sum(axis=1)
    narrowed = weights.astype(values.dtype)

    def add_values(accumulator: Ref) -> None:
        plgpu.wgmma(accumulator, narrowed, values)

    total = pl.run_state(add_values)(plgpu.ACC.init(total * _per_row(decay, total)))
    return total, new_peak, mass
