"""The GPU kernel for integer weights and 16-bit activations.

It computes the transposed matmul, so that the weights are the operand that comes from
registers, and a few tokens are padded to 8 rather than to 64.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.copies import await_copies, barrier_at, copy_barriers, fence, start_copy
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.layouts import ROWS, Ref, broadcast_rows, iota, swizzled, zeros
from pallas_kernels.gpu.mma import mma
from pallas_kernels.gpu.tuning import current_tuning
from pallas_kernels.options import Backend
from pallas_kernels.quantized_matmul.matrix import INPUT_MULTIPLE, RUN, PackedMatrices, middle_code

STEP = INPUT_MULTIPLE  # the inputs that one pipeline stage holds
# For each dtype: the bits of the float whose last mantissa bit is worth 1, and its value.
_UNIT_MANTISSA = {"bfloat16": (0x4300, 128), "float16": (0x6400, 1024)}


class Stages(NamedTuple):
    """One entry for each operand: its array in global memory, or its ring of shared buffers."""

    x: Ref
    words: Ref
    scales: Ref
    zeros: Ref | None


def matmul(
    x: Array, matrices: PackedMatrices, index: Array, backend: Backend, splits: int | None
) -> Array:
    gpu = current_gpu()
    tuning = current_tuning()
    block_tokens = min(tuning.matmul_block_tokens, pl.cdiv(len(x), 8) * 8)
    padded = jnp.pad(x, ((0, -len(x) % block_tokens), (0, 0)))
    num_tiles = 2 if matrices.outputs % (2 * ROWS) == 0 else 1
    block_outputs = num_tiles * ROWS
    grid = {"outputs": matrices.outputs // block_outputs, "tokens": len(padded) // block_tokens}
    num_steps = matrices.inputs // STEP
    if splits is None:
        splits_to_fill_gpu = gpu.blocks_to_fill // (grid["outputs"] * grid["tokens"])
        # Writing and reading the partial sums should move fewer bytes than the weights do.
        affordable_splits = matrices.inputs * matrices.bits // (2 * 32 * len(padded))
        splits = min(
            splits_to_fill_gpu, affordable_splits, num_steps // tuning.matmul_min_split_steps
        )
    splits = min(max(splits, 1), num_steps)
    grid["split"] = splits

    # The stages must let two blocks share an H100's SM, and one fit the 99 KiB of an Ada.
    num_stages = 4 if block_tokens <= 32 and (gpu.has_wgmma or matrices.bits == 4) else 2
    group_buffer: Any = plgpu.SMEM(
        (num_stages, STEP // matrices.group_size, block_outputs), x.dtype
    )
    # These copies are too small for cp.async, so the kernel reads them from global memory.
    if not gpu.has_tma:
        group_buffer = None
    stages = Stages(
        x=swizzled((num_stages, block_tokens, STEP), x.dtype, RUN),
        words=swizzled(
            (num_stages, STEP * matrices.bits // 16, block_outputs), matrices.words.dtype
        ),
        scales=group_buffer,
        zeros=None if matrices.zeros is None else group_buffer,
    )
    sources = Stages(padded, matrices.words, matrices.scales, matrices.zeros)
    filled = copy_barriers(len(jax.tree.leaves(sources)), num_stages)
    partial_sums = launch(
        partial(_kernel, matrices.bits, middle_code(matrices.coding)),
        (index.reshape(1), sources),
        interpret=backend == "interpret",
        out_type=jax.ShapeDtypeStruct((splits, matrices.outputs, len(padded)), jnp.float32),
        scratch_types=[stages, filled],
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
    )
    # Atomics would add the splits in an order that changes from run to run.
    return partial_sums.sum(axis=0).T[: len(x)]


def _kernel(
    bits: int,
    default_zero: int,
    index: Ref,
    sources: Stages,
    output: Ref,
    stages: Stages,
    filled: Ref,
) -> None:
    num_stages, block_tokens, _ = stages.x.shape
    block_outputs = stages.words.shape[2]
    first_output = lax.axis_index("outputs") * block_outputs
    token_slice = pl.ds(lax.axis_index("tokens") * block_tokens, block_tokens)
    split = lax.axis_index("split")
    matrix = index[0]
    num_steps = sources.x.shape[1] // STEP
    splits = output.shape[0]
    begin = lax.div(split * num_steps, splits)
    end = lax.div((split + 1) * num_steps, splits)

    def step_slices(step: Array) -> Stages:
        def weight_slice(source: Ref | None) -> Ref | None:
            if source is None:
                return None
            rows = source.shape[1] // num_steps
            return source.at[matrix, pl.ds(step * rows, rows), pl.ds(first_output, block_outputs)]

        return Stages(
            sources.x.at[token_slice, pl.ds(step * STEP, STEP)], *map(weight_slice, sources[1:])
        )

    def load(step: Array) -> None:
        @pl.when(step < end)
        def _() -> None:
            slot = lax.rem(step, num_stages)
            for source, ring in zip(step_slices(step), stages, strict=True):
                if ring is not None:
                    start_copy(source, ring.at[slot], barrier_at(filled, slot))

    def accumulate_step(step: Array, accs: list[Array]) -> list[Array]:
        slot = lax.rem(step, num_stages)
        num_copies = sum(ring is not None for ring in stages)
        await_copies(
            barrier_at(filled, slot), (num_stages - 1) * num_copies, step + num_stages <= end
        )
        pairs = zip(step_slices(step), stages, strict=True)
        stage = Stages(*(source if ring is None else ring.at[slot] for source, ring in pairs))
        runs = [stage.x.at[:, pl.ds(start, RUN)].transpose((1, 0)) for start in range(0, STEP, RUN)]

        def operands(tile: int) -> Iterator[tuple[Array, Ref]]:
            weights = _dequantize(stage, pl.ds(tile * ROWS, ROWS), bits, default_zero)
            return zip(weights, runs, strict=True)

        def multiply_with_wgmma(*acc_refs: Ref) -> list[Array]:
            for tile, (acc_ref, acc) in enumerate(zip(acc_refs, accs, strict=True)):
                pairs = operands(tile)
                acc_ref[...] = acc
                for weights, activations in pairs:
                    plgpu.wgmma(acc_ref, weights, activations)
            return [acc_ref[...] for acc_ref in acc_refs]

        def multiply_with_mma(tile: int, acc: Array) -> Array:
            for weights, activations in operands(tile):
                acc = mma(acc, weights, activations)
            return acc

        if current_gpu().has_wgmma:
            acc_types = [plgpu.ACC((ROWS, block_tokens), jnp.float32)] * len(accs)
            accs = pl.run_scoped(multiply_with_wgmma, *acc_types)
        else:
            accs = [multiply_with_mma(tile, acc) for tile, acc in enumerate(accs)]
        fence()
        load(step + num_stages)
        return accs

    for ahead in range(num_stages):
        load(begin + ahead)
    initial = [zeros((ROWS, block_tokens))] * (block_outputs // ROWS)
    accs = lax.fori_loop(begin, end, accumulate_step, initial)
    for tile, acc in enumerate(accs):
        output[split, pl.ds(first_output + tile * ROWS, ROWS), token_slice] = acc


def _dequantize(stage: Stages, outputs: Any, bits: int, default_zero: int) -> list[Array]:
    """A stage's weights for 64 outputs, as [outputs, RUN] arrays in the order of the inputs."""
    dtype = stage.x.dtype
    group_size = STEP // stage.scales.shape[0]
    exponent_bits, offset = _UNIT_MANTISSA[dtype.name]

    def nibble(words: Array, shift: int) -> Array:
        """Return four bits as a float, plus `offset`.

        Setting the exponent's bits is far faster than converting an integer.
        """
        return lax.bitcast_convert_type(((words >> shift) & 0xF) | exponent_bits, dtype)

    def per_group(values: Ref, first: int, like: Array) -> Array:
        """Broadcast the scales or zeros of the run that starts at input `first`."""

        def load_group(position: int) -> Array:
            row = values.at[(first + position) // group_size, outputs]
            by_row = plgpu.Layout.WGMMA.reduce(1)
            loaded = plgpu.load(row, layout=by_row, optimized=current_gpu().has_tma)
            return broadcast_rows(loaded, like)

        result = load_group(0)
        for position in range(group_size, RUN, group_size):
            result = jnp.where(iota(like.shape, 1) < position, result, load_group(position))
        return result

    runs: list[Array] = []
    for first_word in range(0, stage.words.shape[0], RUN):
        tile = stage.words.at[pl.ds(first_word, RUN), outputs]
        words = plgpu.load(tile.transpose((1, 0)), layout=plgpu.Layout.WGMMA_TRANSPOSED)
        words = plgpu.layout_cast(words, plgpu.Layout.WGMMA)
        for shift in range(0, 16, bits):
            first = len(runs) * RUN
            codes = nibble(words, shift)
            zero = default_zero if stage.zeros is None else per_group(stage.zeros, first, codes)
            # Every step before the scaling is exact, even with bfloat16's eight bits.
            if bits == 4:
                centered = codes - (zero + offset)
            else:
                centered = (nibble(words, shift + 4) - offset) * 16 + (codes - offset) - zero
            runs.append(centered * per_group(stage.scales, first, codes))
    return runs
