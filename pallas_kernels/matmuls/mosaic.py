"""The GPU kernel for every matmul: dense or quantized weights, one matrix or one for each tile.

It computes the transposed matmul, so that the weights are the operand that comes from registers,
where they are unpacked, and a few tokens are padded to 8 rather than to 64.
"""

import functools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.copies import (
    await_copies,
    barrier_at,
    copy_barriers,
    copyable_columns,
    fence,
    start_copy,
    store_unoptimized,
)
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.layouts import MMA_COLUMNS, ROWS, Ref, swizzled, zeros
from pallas_kernels.gpu.mma import mma
from pallas_kernels.matmuls.blocking import Blocking, Job, choose_blocking, even_tile_rows
from pallas_kernels.matmuls.groups import RowTiles, max_tile_rows
from pallas_kernels.matmuls.packed import Coding, Matrices, PackedMatrices
from pallas_kernels.matmuls.weight_tile import WeightTile, load_by_output
from pallas_kernels.options import Backend, Gate
from pallas_kernels.utils import cdiv


class WeightRefs(NamedTuple):
    """A ref for each array of the weights, in global or in shared memory."""

    words: Ref
    scales: Ref | None = None
    zeros: Ref | None = None


class Operands(NamedTuple):
    x: Ref
    weights: WeightRefs
    tiles: RowTiles | None  # Without them, every tile is used, and has matrix 0.
    bias: Ref | None


class SharedMemory(NamedTuple):
    x: Ref
    panels: tuple[WeightRefs, ...]
    filled: Ref | None  # a barrier for each stage


def matmul(
    x: Array, matrices: Matrices, backend: Backend, result_dtype: DTypeLike, splits: int | None
) -> Array:
    tile_rows = even_tile_rows(len(x), max_tile_rows(matrices))
    num_tiles = cdiv(len(x), tile_rows)
    padded = jnp.pad(x, ((0, num_tiles * tile_rows - len(x)), (0, 0)))
    blocking = choose_blocking(matrices, num_tiles, tile_rows, is_gated=False, splits=splits)
    dtype = result_dtype if blocking.splits == 1 else jnp.float32
    partial_sums = _launch(blocking, padded, matrices, dtype, backend)
    # XLA fuses these additions into whatever reads them. Atomics would add in a changing order.
    return functools.reduce(operator.add, partial_sums)[: len(x)].astype(jnp.float32)


def grouped_matmul(
    x: Array,
    matrices: Matrices,
    tiles: RowTiles,
    backend: Backend,
    bias: Array | None,
    gate: Gate | None,
    result_dtype: DTypeLike,
) -> Array:
    num_tiles = len(tiles.matrix)
    blocking = choose_blocking(matrices, num_tiles, len(x) // num_tiles, bool(gate), splits=1)
    return _launch(blocking, x, matrices, result_dtype, backend, tiles, bias, gate)[0]


def _launch(
    blocking: Blocking,
    x: Array,
    matrices: Matrices,
    result_dtype: DTypeLike,
    backend: Backend,
    tiles: RowTiles | None = None,
    bias: Array | None = None,
    gate: Gate | None = None,
) -> Array:
    """Return the result of each split, [splits, rows, outputs]."""
    coding = None
    weights = WeightRefs(matrices)
    if isinstance(matrices, PackedMatrices):
        coding = matrices.coding
        weights = WeightRefs(matrices.words, matrices.scales, matrices.zeros)
    num_thread_blocks = min(blocking.max_jobs, current_gpu().blocks_to_fill)

    def kernel(operands: Operands, output: Ref, shared: SharedMemory) -> None:
        num_used: Array | int = blocking.num_tiles
        if operands.tiles is not None:
            num_used = operands.tiles.ends[operands.tiles.ends.shape[0] - 1]
        num_jobs = num_used * blocking.num_blocks * blocking.splits

        # Looping leaves no thread blocks to launch for the tiles that turn out to be unused.
        @pl.loop(lax.axis_index("block"), num_jobs, step=num_thread_blocks)
        def _(index: Array) -> None:
            pipeline = Pipeline(blocking, coding, operands, shared, blocking.job(index, num_used))
            pipeline.store(pipeline.run(), gate, output)

    shape = (blocking.splits, len(x), blocking.num_blocks * blocking.panel_outputs)
    return launch(
        kernel,
        (Operands(x, weights, tiles, bias),),
        interpret=backend == "interpret",
        out_type=jax.ShapeDtypeStruct(shape, result_dtype),
        scratch_types=[_scratch(blocking, blocking.num_stages(matrices), x.dtype, weights)],
        grid=(num_thread_blocks,),
        grid_names=("block",),
        kernel_name="matmul" if tiles is None else "grouped_matmul",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )


def _scratch(
    blocking: Blocking, num_stages: int, dtype: jnp.dtype, weights: WeightRefs
) -> SharedMemory:
    gpu = current_gpu()

    def ring_shape(array: Array) -> tuple[int, int, int]:
        return num_stages, array.shape[1] // blocking.num_steps, blocking.panel_outputs

    def by_group(array: Array | None) -> Any:
        # These copies are too small for cp.async, so the kernel reads them from global memory.
        if array is None or not gpu.has_tma:
            return None
        return plgpu.SMEM(ring_shape(array), array.dtype)

    words_shape = ring_shape(weights.words)
    words = swizzled(words_shape, weights.words.dtype, copyable_columns(words_shape, ROWS))
    panel = WeightRefs(words, by_group(weights.scales), by_group(weights.zeros))
    x_shape = (num_stages, blocking.tile_rows, blocking.step)
    num_copies = 1 + blocking.num_panels * sum(ring is not None for ring in panel)
    return SharedMemory(
        x=swizzled(
            x_shape, dtype, None if gpu.has_wgmma else copyable_columns(x_shape, MMA_COLUMNS)
        ),
        panels=(panel,) * blocking.num_panels,
        filled=copy_barriers(num_copies, num_stages),
    )


@dataclass
class Pipeline:
    """Runs one job. It awaits every copy that it starts, so nothing carries over to the next."""

    blocking: Blocking
    coding: Coding | None
    operands: Operands
    shared: SharedMemory
    job: Job

    def __post_init__(self) -> None:
        blocking = self.blocking
        tiles = self.operands.tiles
        self._matrix = 0 if tiles is None else tiles.matrix[self.job.tile]
        self._rows = pl.ds(self.job.tile * blocking.tile_rows, blocking.tile_rows)
        self._begin = lax.div(self.job.split * blocking.num_steps, blocking.splits)
        self._end = lax.div((self.job.split + 1) * blocking.num_steps, blocking.splits)
        self._num_stages = self.shared.x.shape[0]
        # Each accumulator has 64 outputs: those of this panel, from this offset on.
        self._places = [
            (panel, offset)
            for panel in range(blocking.num_panels)
            for offset in range(0, blocking.panel_outputs, ROWS)
        ]

    def run(self) -> list[Array]:
        """Return the [64, rows] sums."""
        pl.loop(self._begin, self._begin + self._num_stages)(self._load)
        initial = [zeros((ROWS, self.blocking.tile_rows))] * len(self._places)
        return lax.fori_loop(self._begin, self._end, self._accumulate, initial)

    def store(self, accs: list[Array], gate: Gate | None, output: Ref) -> None:
        columns = [pl.ds(self._first_output(panel) + at, ROWS) for panel, at in self._places]
        if (bias := self.operands.bias) is not None:
            accs = [
                acc + load_by_output(bias.at[self._matrix, outputs], acc, False).astype(acc.dtype)
                for acc, outputs in zip(accs, columns, strict=True)
            ]
        if gate:
            accs = [gate(*accs)]
            columns = columns[:1]
        for acc, outputs in zip(accs, columns, strict=True):
            target = output.at[self.job.split, self._rows, outputs].transpose((1, 0))
            result = plgpu.layout_cast(acc.astype(output.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
            store_unoptimized(target, result)

    def _first_output(self, panel: int) -> Array:
        return (panel * self.blocking.num_blocks + self.job.block) * self.blocking.panel_outputs

    def _weight_slices(self, panel: int, step: Array) -> WeightRefs:
        outputs = pl.ds(self._first_output(panel), self.blocking.panel_outputs)

        def cut(array: Ref) -> Ref:
            rows = array.shape[1] // self.blocking.num_steps
            return array.at[self._matrix, pl.ds(step * rows, rows), outputs]

        return WeightRefs(
            *(None if array is None else cut(array) for array in self.operands.weights)
        )

    def _load(self, step: Array) -> None:
        @pl.when(step < self._end)
        def _() -> None:
            slot = lax.rem(step, self._num_stages)
            filled = barrier_at(self.shared.filled, slot)
            inputs = pl.ds(step * self.blocking.step, self.blocking.step)
            start_copy(self.operands.x.at[self._rows, inputs], self.shared.x.at[slot], filled)
            for panel, rings in enumerate(self.shared.panels):
                for source, ring in zip(self._weight_slices(panel, step), rings, strict=True):
                    if ring is not None:
                        start_copy(source, ring.at[slot], filled)

    def _accumulate(self, step: Array, accs: list[Array]) -> list[Array]:
        slot = lax.rem(step, self._num_stages)
        # With cp.async, a stage is one copy of the activations and one of each panel's words.
        num_pending = (self._num_stages - 1) * (1 + self.blocking.num_panels)
        all_started = step + self._num_stages <= self._end
        await_copies(barrier_at(self.shared.filled, slot), num_pending, all_started)

        x = self.shared.x.at[slot]
        weights = [self._weight_tile(step, slot, *place) for place in self._places]
        add = _add_scaled_products if weights[0].scales_sums else _add_products
        accs = add(accs, weights, x)
        fence()
        self._load(step + self._num_stages)
        return accs

    def _weight_tile(self, step: Array, slot: Array, panel: int, offset: int) -> WeightTile:
        pairs = zip(self._weight_slices(panel, step), self.shared.panels[panel], strict=True)
        stage = WeightRefs(*(source if ring is None else ring.at[slot] for source, ring in pairs))
        return WeightTile(*stage, pl.ds(offset, ROWS), self.coding, self.shared.x.dtype)


def _add_scaled_products(accs: list[Array], tiles: list[WeightTile], x: Ref) -> list[Array]:
    """Return each `acc + scale * (weights @ x.T)`."""
    # With many rows, the registers hold the unscaled sums of only one tile at a time.
    at_once = len(tiles) if x.shape[0] <= ROWS // 2 else 1
    results = []
    for first in range(0, len(tiles), at_once):
        some = slice(first, first + at_once)
        sums = _add_products([zeros((ROWS, x.shape[0]))] * at_once, tiles[some], x)
        for acc, tile, unscaled in zip(accs[some], tiles[some], sums, strict=True):
            # Without the barrier, the compiler keeps these sums until the last tile has its own.
            results.append(lax.optimization_barrier(acc + tile.scale(unscaled)))
    return results


def _add_products(accs: list[Array], tiles: list[WeightTile], x: Ref) -> list[Array]:
    """Return each `acc + weights @ x.T`."""

    def with_wgmma(*acc_refs: Ref) -> list[Array]:
        for acc_ref, acc, tile in zip(acc_refs, accs, tiles, strict=True):
            weights = tile.load()
            acc_ref[...] = acc
            plgpu.wgmma(acc_ref, weights, x.transpose((1, 0)))
        return [acc_ref[...] for acc_ref in acc_refs]

    def with_mma(acc: Array, tile: WeightTile) -> Array:
        weights = tile.load()
        for first in range(0, x.shape[1], MMA_COLUMNS):
            inputs = slice(first, first + MMA_COLUMNS)
            acc = mma(acc, weights[:, inputs], x.at[:, inputs].transpose((1, 0)))
        return acc

    if current_gpu().has_wgmma:
        return pl.run_scoped(with_wgmma, *[plgpu.ACC((ROWS, x.shape[0]), jnp.float32)] * len(accs))
    return list(map(with_mma, accs, tiles))
