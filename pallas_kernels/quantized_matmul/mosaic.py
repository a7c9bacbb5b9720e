"""The GPU kernel for integer weights and 16-bit activations.

It computes the transposed product, so that the weights are the operand that comes from
registers, and a few tokens are padded to 8 rather than to 64.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.copies import await_copies, barrier_at, copy_barriers, fence, start_copy
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.layouts import ROWS, Ref, iota, per_row, swizzled, zeros
from pallas_kernels.gpu.mma import mma
from pallas_kernels.gpu.tuning import current_tuning
from pallas_kernels.options import Backend
from pallas_kernels.quantized_matmul.matrix import INPUT_MULTIPLE, RUN, PackedMatrices, middle_code

STEP = INPUT_MULTIPLE  # inputs in a stage
# The bits of the number whose last mantissa bit is worth 1, and that number.
_UNIT_MANTISSA = {"bfloat16": (0x4300, 128), "float16": (0x6400, 1024)}


class Stages(NamedTuple):
    x: Ref
    words: Ref
    scales: Ref
    zeros: Ref | None


def product(
    x: Array, matrices: PackedMatrices, index: Array, backend: Backend, splits: int | None
) -> Array:
    gpu = current_gpu()
    tuning = current_tuning()
    tokens = min(tuning.matmul_block_tokens, -(-len(x) // 8) * 8)
    padded = jnp.pad(x, ((0, -len(x) % tokens), (0, 0)))
    tiles = 1 if matrices.outputs % (2 * ROWS) else 2
    grid = {"outputs": matrices.outputs // (tiles * ROWS), "tokens": len(padded) // tokens}
    steps = matrices.inputs // STEP
    if splits is None:
        to_fill = gpu.blocks_to_fill // (grid["outputs"] * grid["tokens"])
        # Writing and reading the partial sums should move fewer bytes than the weights do.
        affordable = matrices.inputs * matrices.bits // (2 * 32 * len(padded))
        splits = min(to_fill, affordable, steps // tuning.matmul_min_split_steps)
    grid["split"] = splits = min(max(splits, 1), steps)

    # Few enough for two blocks to share an H100's SM, and for one to fit the 99 KiB of an Ada.
    depth = 4 if tokens <= 32 and (gpu.has_wgmma or matrices.bits == 4) else 2
    by_group: Any = plgpu.SMEM((depth, STEP // matrices.group_size, tiles * ROWS), x.dtype)
    if not gpu.has_tma:  # too small a copy for cp.async, so they are read where they lie
        by_group = None
    stages = Stages(
        x=swizzled((depth, tokens, STEP), x.dtype, RUN),
        words=swizzled((depth, STEP * matrices.bits // 16, tiles * ROWS), matrices.words.dtype),
        scales=by_group,
        zeros=None if matrices.zeros is None else by_group,
    )
    sources = Stages(padded, matrices.words, matrices.scales, matrices.zeros)
    filled = copy_barriers(len(jax.tree.leaves(sources)), depth)
    partial_sums = launch(
        partial(_kernel, matrices.bits, middle_code(matrices.coding)),
        (index.reshape(1), sources),
        interpret=backend == "interpret",
        out_type=jax.ShapeDtypeStruct((splits, matrices.outputs, len(padded)), jnp.float32),
        scratch_types=[stages, filled],
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
    )
    # Not atomics, whose order of sums would change from run to run.
    return partial_sums.sum(axis=0).T[: len(x)]


def _kernel(
    bits: int, middle: int, index: Ref, sources: Stages, output: Ref, stages: Stages, filled: Ref
) -> None:
    depth, tokens, _ = stages.x.shape
    outputs = stages.words.shape[2]
    first_output = lax.axis_index("outputs") * outputs
    own_tokens = pl.ds(lax.axis_index("tokens") * tokens, tokens)
    split, matrix = lax.axis_index("split"), index[0]
    steps, splits = sources.x.shape[1] // STEP, output.shape[0]
    begin, end = lax.div(split * steps, splits), lax.div((split + 1) * steps, splits)

    def parts(step: Array) -> Stages:
        def part(source: Ref | None) -> Ref | None:
            if source is None:
                return None
            rows = source.shape[1] // steps
            return source.at[matrix, pl.ds(step * rows, rows), pl.ds(first_output, outputs)]

        return Stages(sources.x.at[own_tokens, pl.ds(step * STEP, STEP)], *map(part, sources[1:]))

    def load(step: Array) -> None:
        @pl.when(step < end)
        def _() -> None:
            slot = lax.rem(step, depth)
            for source, ring in zip(parts(step), stages, strict=True):
                if ring is not None:
                    start_copy(source, ring.at[slot], barrier_at(filled, slot))

    def visit(step: Array, totals: list[Array]) -> list[Array]:
        slot, copies = lax.rem(step, depth), sum(ring is not None for ring in stages)
        await_copies(barrier_at(filled, slot), (depth - 1) * copies, step + depth <= end)
        pairs = zip(parts(step), stages, strict=True)
        stage = Stages(*(source if ring is None else ring.at[slot] for source, ring in pairs))
        runs = [stage.x.at[:, pl.ds(at, RUN)].transpose((1, 0)) for at in range(0, STEP, RUN)]

        def operands(tile: int) -> Iterator[tuple[Array, Ref]]:
            weights = _dequantized(stage, pl.ds(tile * ROWS, ROWS), bits, middle)
            return zip(weights, runs, strict=True)

        def multiply(*accumulators: Ref) -> list[Array]:
            for tile, (accumulator, total) in enumerate(zip(accumulators, totals, strict=True)):
                pairs = operands(tile)
                accumulator[...] = total
                for pair in pairs:
                    plgpu.wgmma(accumulator, *pair)
            return [accumulator[...] for accumulator in accumulators]

        if current_gpu().has_wgmma:
            totals = pl.run_scoped(
                multiply, *[plgpu.ACC((ROWS, tokens), jnp.float32)] * len(totals)
            )
        else:
            totals = [
                reduce(lambda total, pair: mma(total, *pair), operands(tile), total)
                for tile, total in enumerate(totals)
            ]
        fence()
        load(step + depth)
        return totals

    for ahead in range(depth):
        load(begin + ahead)
    totals = lax.fori_loop(begin, end, visit, [zeros((ROWS, tokens))] * (outputs // ROWS))
    for tile, total in enumerate(totals):
        output[split, pl.ds(first_output + tile * ROWS, ROWS), own_tokens] = total


def _dequantized(stage: Stages, outputs: Any, bits: int, middle: int) -> list[Array]:
    """A stage's weights for 64 outputs, as [outputs, RUN] arrays in the order of the inputs."""
    dtype, group_size = stage.x.dtype, STEP // stage.scales.shape[0]
    pattern, offset = _UNIT_MANTISSA[dtype.name]

    def nibble(words: Array, shift: int) -> Array:
        """Plus `offset`. Setting the exponent's bits is far faster than converting an integer."""
        return lax.bitcast_convert_type(((words >> shift) & 0xF) | pattern, dtype)

    def by_group(values: Ref, first: int, like: Array) -> Array:
        def of(position: int) -> Array:
            row = values.at[(first + position) // group_size, outputs]
            by_row = plgpu.Layout.WGMMA.reduce(1)
            return per_row(plgpu.load(row, layout=by_row, optimized=current_gpu().has_tma), like)

        found = of(0)
        for position in range(group_size, RUN, group_size):
            found = jnp.where(iota(like.shape, 1) < position, found, of(position))
        return found

    runs: list[Array] = []
    for top in range(0, stage.words.shape[0], RUN):
        tile = stage.words.at[pl.ds(top, RUN), outputs]
        words = plgpu.load(tile.transpose((1, 0)), layout=plgpu.Layout.WGMMA_TRANSPOSED)
        words = plgpu.layout_cast(words, plgpu.Layout.WGMMA)
        for shift in range(0, 16, bits):
            first, codes = len(runs) * RUN, nibble(words, shift)
            zero = middle if stage.zeros is None else by_group(stage.zeros, first, codes)
            # Every step before the scaling is exact, even with bfloat16's eight bits.
            if bits == 4:
                centred = codes - (zero + offset)
            else:
                centred = (nibble(words, shift + 4) - offset) * 16 + (codes - offset) - zero
            runs.append(centred * by_group(stage.scales, first, codes))
    return runs
