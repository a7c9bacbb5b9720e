"""Sorting tokens by expert into tiles of rows, so that each tile is multiplied by one matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.gpu.architecture import for_cpu
from pallas_kernels.gpu.tuning import current_tuning
from pallas_kernels.matmuls.packed import Matrices, PackedMatrices, kernel_takes
from pallas_kernels.options import Backend
from pallas_kernels.utils import cdiv, max_tiles, round_up

# A tensor core takes its rows in eights.
ROW_MULTIPLE = 8
# Up to here the weights take longer to read than the rows to multiply, even at four bits.
FREE_ROWS = 32
MAX_XLA_ROWS = 256
INVARIANT_XLA_ROWS = 64
MAX_COMPARED_TOKENS = 256


class RowTiles(NamedTuple):
    """Says which matrix each tile of rows is multiplied by. Equal matrices are adjacent."""

    ends: Array  # [matrices] where each one's tiles end; those past the last end are skipped
    matrix: Array  # [tiles]


class Groups(NamedTuple):
    """Where each (token, choice) pair lies among the rows of the tiles."""

    tiles: RowTiles
    rows: Array  # [tokens, choices]; a pair that has no matrix lies past the last row
    num_rows: int

    def gather(self, x: Array) -> Array:
        """[tokens, size] -> [rows, size]. A row that holds no pair repeats token 0."""
        tokens = lax.broadcasted_iota(jnp.int32, self.rows.shape, 0)
        if _compares_all_pairs(len(x)):
            is_source = self.rows.ravel() == jnp.arange(self.num_rows)[:, None]
            return x[jnp.where(is_source, tokens.ravel(), 0).max(axis=1)]
        sources = jnp.zeros(self.num_rows, jnp.int32)
        return x[sources.at[self.rows].set(tokens, mode="drop", unique_indices=True)]

    def combine(self, y: Array, weights: Array) -> Array:
        """[rows, size] -> [tokens, size]: the weighted sum of each token's pairs, in float32."""
        weights = jnp.where(self.rows < self.num_rows, weights, 0)
        total = jnp.zeros((len(weights), y.shape[1]), jnp.float32)
        # The terms are added one by one, since the order of a reduction depends on its shape.
        for rows, weight in zip(self.rows.T, weights.T[:, :, None], strict=True):
            values = y.at[rows].get(mode="clip").astype(jnp.float32)
            # Selecting keeps out the NaN of rows that were never written.
            total += jnp.where(weight == 0, 0, values) * weight
        # Fused into the residual stream, this takes more memory and is slower to compile.
        return lax.optimization_barrier(total)


def max_tile_rows(matrices: Matrices) -> int:
    """Return the most rows whose sums fit the kernel's registers."""
    tuning = current_tuning()
    is_packed = isinstance(matrices, PackedMatrices)
    return tuning.matmul_packed_tile_rows if is_packed else tuning.matmul_tile_rows


def choose_tile_rows(
    stacks: Sequence[Matrices],
    num_tokens: int,
    mean_rows: int,
    backend: Backend,
    batch_invariant: bool = False,
) -> int:
    """Return the rows of a tile that passes through these stacks of matrices.

    Each matrix gets `mean_rows` on average, and at most one from each token.
    """
    if all(kernel_takes(matrices, backend) for matrices in stacks):
        # A matrix is read once for each of its tiles, so most should need only one.
        roomy = max(FREE_ROWS, 2 * mean_rows)
        return round_up(min(roomy, num_tokens, *map(max_tile_rows, stacks)), ROW_MULTIPLE)
    if batch_invariant:
        return INVARIANT_XLA_ROWS
    rows = min(num_tokens, max(ROW_MULTIPLE, mean_rows), MAX_XLA_ROWS)
    if any(kernel_takes(matrices, backend) for matrices in stacks):
        return round_up(min(rows, *map(max_tile_rows, stacks)), ROW_MULTIPLE)
    return rows


def sort_into_tiles(choices: Array, num_matrices: int, tile_rows: int) -> Groups:
    """Group the [tokens, choices] pairs by matrix. A token's choices must differ.

    A choice outside `range(num_matrices)` gets no row, and so costs nothing.
    """
    num_tokens = len(choices)
    matrices = jnp.arange(num_matrices)
    sizes = (choices.ravel() == matrices[:, None]).sum(axis=1)
    tiles_each = cdiv(sizes, tile_rows)
    ends = jnp.where(matrices <= matrices[:, None], tiles_each, 0).sum(axis=1)

    num_tiles = min(
        choices.size,
        max_tiles(choices.size, num_matrices, tile_rows),
        num_matrices * cdiv(num_tokens, tile_rows),
    )
    tiles = RowTiles(ends, (ends[:-1] <= jnp.arange(num_tiles)[:, None]).sum(axis=1))

    num_rows = num_tiles * tile_rows
    has_matrix = (choices >= 0) & (choices < num_matrices)
    rows = (ends - tiles_each)[choices] * tile_rows + _earlier_tokens(choices, num_matrices)
    past_the_end = num_rows + jnp.arange(choices.size).reshape(choices.shape)
    return Groups(tiles, jnp.where(has_matrix, rows, past_the_end), num_rows)


def _earlier_tokens(choices: Array, num_matrices: int) -> Array:
    """For each pair, how many earlier tokens made the same choice."""
    if _compares_all_pairs(len(choices)):
        flat = choices.ravel()
        index = jnp.arange(flat.size)
        is_earlier = (flat == flat[:, None]) & (index < index[:, None])
        return is_earlier.sum(axis=1).reshape(choices.shape)
    is_chosen = (choices[:, :, None] == jnp.arange(num_matrices)).any(axis=1)
    return jnp.take_along_axis(jnp.cumsum(is_chosen, axis=0), choices, axis=1, mode="clip") - 1


def _compares_all_pairs(num_tokens: int) -> bool:
    """On a GPU that takes one launch, where a scan or a scatter takes several."""
    return num_tokens <= MAX_COMPARED_TOKENS and not for_cpu()
