"""The matmuls in plain JAX. Quantized weights are dequantized one panel of outputs at a time."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import DTypeLike

from pallas_kernels.gpu.architecture import for_cpu
from pallas_kernels.matmuls.groups import RowTiles
from pallas_kernels.matmuls.packed import (
    SIZE_MULTIPLE,
    Matrices,
    PackedMatrices,
    code_values,
    middle_code,
    unpack_codes,
)
from pallas_kernels.options import Gate
from pallas_kernels.utils import cdiv, zeros_after

# Weights in a panel: what a CPU's cache holds, and what keeps a GPU busy between launches.
CPU_PANEL = 1 << 20
GPU_PANEL = 1 << 26
# By an H100's data sheet, reading a matrix takes longer than multiplying this many rows.
FIXED_ROWS = 128


def matmul(x: Array, matrices: Matrices, batch_invariant: bool) -> Array:
    multiply = partial(_multiply, matrices, jnp.int32(0))
    return in_fixed_blocks(multiply, x) if batch_invariant else multiply(x)


def in_fixed_blocks(multiply: Callable[[Array], Array], x: Array) -> Array:
    """Apply a matmul to `FIXED_ROWS` rows at a time, since a library picks its kernel by shape."""
    padded = jnp.pad(x, [(0, -len(x) % FIXED_ROWS)] + [(0, 0)] * (x.ndim - 1))

    def multiply_block(block: Array) -> Array:
        # The barriers keep XLA from leaving the padding out of the matmul.
        return lax.optimization_barrier(multiply(lax.optimization_barrier(block)))

    if len(padded) == FIXED_ROWS:
        return multiply_block(padded)[: len(x)]
    blocks = lax.map(multiply_block, padded.reshape(-1, FIXED_ROWS, *x.shape[1:]))
    return lax.collapse(blocks, 0, 2)[: len(x)]


def grouped_matmul(
    x: Array,
    matrices: Matrices,
    tiles: RowTiles,
    bias: Array | None,
    gate: Gate | None,
    result_dtype: DTypeLike,
) -> Array:
    num_tiles = len(tiles.matrix)
    tile_rows = len(x) // num_tiles

    def run_tile(tile: Array, output: Array) -> Array:
        def run() -> Array:
            index = tiles.matrix[tile]
            y = _multiply(matrices, index, lax.dynamic_slice_in_dim(x, tile * tile_rows, tile_rows))
            if bias is not None:
                y += bias[index]
            if gate:
                y = gate(*jnp.split(y, 2, axis=1))
            y = y.astype(result_dtype)
            return lax.dynamic_update_slice_in_dim(output, y, tile * tile_rows, 0)

        return lax.cond(tile < tiles.ends[-1], run, lambda: output)

    outputs = matrices.shape[2] // (2 if gate else 1)
    output = zeros_after(x, ShapeDtypeStruct((len(x), outputs), result_dtype))
    # The trip count is fixed, because gradients cannot flow through a loop of unknown length.
    return lax.fori_loop(0, num_tiles, run_tile, output)


def _multiply(matrices: Matrices, index: Array, x: Array) -> Array:
    if not isinstance(matrices, PackedMatrices):
        return _dot(x, matrices[index])
    # Dequantizing depends on no activation, so XLA could otherwise do it for every layer up front.
    x, packed = lax.optimization_barrier((x, matrices))
    if not for_cpu():
        return _multiply_by_panels(GPU_PANEL, x, packed, index)
    # A panel is made in float32, and rounding it costs more than a narrower matmul saves.
    return _multiply_by_panels(CPU_PANEL, x.astype(jnp.float32), packed, index)


def _dot(x: Array, weights: Array) -> Array:
    num_tokens = len(x)
    if num_tokens == 1:  # XLA on a CPU has no fast matmul for a single row.
        x = jnp.concatenate([x, x])
    # A GPU would otherwise round float32 operands to 10 bits.
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.dot(x, weights, precision=precision, preferred_element_type=jnp.float32)[:num_tokens]


def _multiply_by_panels(panel_size: int, x: Array, matrices: PackedMatrices, index: Array) -> Array:
    _, inputs, outputs = matrices.shape
    num_tiles = outputs // SIZE_MULTIPLE
    max_panel_tiles = max(1, panel_size // (inputs * SIZE_MULTIPLE))
    num_panels = cdiv(num_tiles, max_panel_tiles)
    width = cdiv(num_tiles, num_panels) * SIZE_MULTIPLE

    def multiply(panel: Array, y: Array) -> Array:
        # JAX clamps the last panel's start so that it fits, in the slices and in the update alike.
        start = panel * width
        weights = _dequantize_panel(matrices, index, start, width).astype(x.dtype)
        return lax.dynamic_update_slice_in_dim(y, _dot(x, weights), start, axis=1)

    output = zeros_after(x, ShapeDtypeStruct((len(x), outputs), jnp.float32))
    return lax.fori_loop(0, num_panels, multiply, output)


def _dequantize_panel(matrices: PackedMatrices, index: Array, start: Array, width: int) -> Array:
    def slice_panel(array: Array) -> Array:
        return lax.dynamic_slice(array, (index, 0, start), (1, array.shape[1], width))[0]

    codes = unpack_codes(slice_panel(matrices.words), matrices.bits)
    values = code_values(codes, matrices.coding).reshape(-1, matrices.group_size, width)
    zeros = (
        middle_code(matrices.coding)
        if matrices.zeros is None
        else slice_panel(matrices.zeros)[:, None]
    )
    return ((values - zeros) * slice_panel(matrices.scales)[:, None]).reshape(-1, width)
