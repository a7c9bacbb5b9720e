"""The quantized matmul in plain JAX, which dequantizes one panel of output columns at a time."""

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from pallas_kernels.gpu.architecture import for_cpu
from pallas_kernels.quantized_matmul.matrix import (
    OUTPUT_MULTIPLE,
    PackedMatrices,
    middle_code,
    unpack_codes,
)
from pallas_kernels.utils import cdiv, zeros_after

# Weights in a panel: what a CPU's cache holds, and what keeps a GPU busy between launches.
CPU_PANEL = 1 << 20
GPU_PANEL = 1 << 26


def matmul(x: Array, matrices: PackedMatrices, index: Array) -> Array:
    # Dequantizing depends on no activation, so XLA could otherwise do it for every layer up front.
    x, matrices = lax.optimization_barrier((x, matrices))
    if not for_cpu():
        return _matmul_by_panels(GPU_PANEL, x, matrices, index)
    # A panel is made in float32, and rounding it costs more than a narrower matmul saves.
    return _matmul_by_panels(CPU_PANEL, x.astype(jnp.float32), matrices, index)


def _matmul_by_panels(panel_size: int, x: Array, matrices: PackedMatrices, index: Array) -> Array:
    num_tiles = matrices.outputs // OUTPUT_MULTIPLE
    max_panel_tiles = max(1, panel_size // (matrices.inputs * OUTPUT_MULTIPLE))
    num_panels = cdiv(num_tiles, max_panel_tiles)
    width = cdiv(num_tiles, num_panels) * OUTPUT_MULTIPLE
    num_tokens = len(x)
    if num_tokens == 1:  # XLA on a CPU has no fast matmul for a single row.
        x = jnp.concatenate([x, x])

    def multiply(panel: Array, y: Array) -> Array:
        # JAX clamps the last panel's start so that it fits, in the slices and in the update alike.
        start = panel * width
        weights = _dequantize_panel(matrices, index, start, width).astype(x.dtype)
        precision = "highest" if x.dtype == jnp.float32 else None
        part = jnp.dot(x, weights, precision=precision, preferred_element_type=jnp.float32)
        return lax.dynamic_update_slice_in_dim(y, part, start, axis=1)

    output = zeros_after(x, ShapeDtypeStruct((len(x), matrices.outputs), jnp.float32))
    return lax.fori_loop(0, num_panels, multiply, output)[:num_tokens]


def _dequantize_panel(matrices: PackedMatrices, index: Array, start: Array, width: int) -> Array:
    def slice_panel(array: Array) -> Array:
        return lax.dynamic_slice(array, (index, 0, start), (1, array.shape[1], width))[0]

    codes = unpack_codes(slice_panel(matrices.words), matrices.bits)
    if matrices.coding == "float8":
        codes = lax.bitcast_convert_type(codes.astype(jnp.uint8), jnp.float8_e4m3fn)
    values = codes.astype(jnp.float32).reshape(-1, matrices.group_size, width)
    zeros = (
        middle_code(matrices.coding)
        if matrices.zeros is None
        else slice_panel(matrices.zeros)[:, None]
    )
    return ((values - zeros) * slice_panel(matrices.scales)[:, None]).reshape(-1, width)
