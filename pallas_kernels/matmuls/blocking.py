"""How the kernel cuts a matmul into jobs, and a job into the steps of its pipeline."""

import math
from typing import NamedTuple

import jax
from jax import Array, lax

from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.layouts import ROWS
from pallas_kernels.gpu.tuning import current_tuning
from pallas_kernels.matmuls.groups import ROW_MULTIPLE
from pallas_kernels.matmuls.packed import MAX_GROUP_SIZE, SIZE_MULTIPLE, Matrices, PackedMatrices
from pallas_kernels.utils import cdiv, round_up

# Jobs run in bands of this many tiles of rows, whose activations stay in L2 meanwhile.
BAND_TILES = 16


class Job(NamedTuple):
    """One tile of rows times one block of outputs, over one split of the inputs."""

    tile: Array
    block: Array
    split: Array


class Blocking(NamedTuple):
    """Only `step` and `splits` affect the order of a sum, and `step` follows from the weights."""

    num_tiles: int
    tile_rows: int
    # A block of outputs is one panel of adjacent outputs, or with a gate, one from each half.
    num_panels: int
    panel_outputs: int
    num_blocks: int
    step: int  # the inputs that one stage of the pipeline holds
    num_steps: int
    splits: int

    @property
    def max_jobs(self) -> int:
        return self.num_tiles * self.num_blocks * self.splits

    def job(self, index: Array, num_used_tiles: Array | int) -> Job:
        """Consecutive jobs share a block, so the tiles of one matrix read it from L2."""
        split = lax.rem(index, self.splits)
        index = lax.div(index, self.splits)
        first_tile = lax.div(index, BAND_TILES * self.num_blocks) * BAND_TILES
        in_band = index - first_tile * self.num_blocks
        band_tiles = lax.min(num_used_tiles - first_tile, BAND_TILES)
        return Job(first_tile + lax.rem(in_band, band_tiles), lax.div(in_band, band_tiles), split)

    def num_stages(self, matrices: Matrices) -> int:
        """Return the depth of the pipeline: the fewer thread blocks, the more each must load."""
        tuning = current_tuning()
        matrix_bytes = sum(
            math.prod(array.shape[1:]) * array.dtype.itemsize for array in jax.tree.leaves(matrices)
        )
        stage_bytes = matrix_bytes // (self.num_blocks * self.num_steps)
        stage_bytes += 2 * self.tile_rows * self.step
        is_crowded = self.max_jobs > 2 * current_gpu().multiprocessors
        wanted = tuning.matmul_stages if is_crowded else 2 * tuning.matmul_stages
        return max(2, min(wanted, (tuning.matmul_shared_kib << 10) // stage_bytes))


def even_tile_rows(num_rows: int, most: int) -> int:
    """Return the rows of equal tiles that cover a plain matmul's activations."""
    fewest_tiles = cdiv(num_rows, most)
    # Padding takes a launch of its own, which in a small matmul costs more than one more tile.
    for num_tiles in (fewest_tiles, fewest_tiles + 1):
        if num_rows % (num_tiles * ROW_MULTIPLE) == 0:
            return num_rows // num_tiles
    return round_up(cdiv(num_rows, fewest_tiles), ROW_MULTIPLE)


def choose_blocking(
    matrices: Matrices, num_tiles: int, tile_rows: int, is_gated: bool, splits: int | None
) -> Blocking:
    """With `splits` None, the inputs are split as far as it takes to fill the GPU."""
    gpu = current_gpu()
    _, inputs, outputs = matrices.shape
    bits = matrices.bits if isinstance(matrices, PackedMatrices) else 16
    # Dense weights take half the step, so that as many stages fit.
    step = SIZE_MULTIPLE if bits == 16 else math.gcd(inputs, MAX_GROUP_SIZE)
    num_steps = inputs // step

    block_outputs = math.gcd(outputs, 2 * ROWS)
    too_few_jobs = splits == 1 and num_tiles * outputs // block_outputs < gpu.multiprocessors
    if too_few_jobs and not is_gated:
        block_outputs = ROWS
    num_blocks = outputs // block_outputs

    if splits is None:
        to_fill_gpu = gpu.blocks_to_fill // (num_tiles * num_blocks)
        # Writing and reading the partial sums should move fewer bytes than the weights do.
        affordable = inputs * bits // (2 * 32 * num_tiles * tile_rows)
        splits = min(to_fill_gpu, affordable, num_steps // current_tuning().matmul_min_split_steps)
    num_panels = 2 if is_gated else 1
    return Blocking(
        num_tiles=num_tiles,
        tile_rows=tile_rows,
        num_panels=num_panels,
        panel_outputs=block_outputs // num_panels,
        num_blocks=num_blocks,
        step=step,
        num_steps=num_steps,
        splits=min(max(splits, 1), num_steps),
    )
