"""The product in plain JAX, which dequantizes a panel of outputs at a time."""

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from pallas_kernels.buffers import zeros_after
from pallas_kernels.gpu.architecture import for_cpu
from pallas_kernels.quantized_matmul.matrix import (
    OUTPUT_MULTIPLE,
    PackedMatrices,
    middle_code,
    unpack_codes,
)

# Weights in a panel: what a CPU's cache holds, and what keeps a GPU busy between launches.
CPU_PANEL, GPU_PANEL = 1 << 20, 1 << 26


def product(x: Array, matrices: PackedMatrices, index: Array) -> Array:
    # Dequantizing depends on no activation, so XLA could otherwise do it for every layer up front.
    x, matrices = lax.optimization_barrier((x, matrices))
    if not for_cpu():
        return _by_panels(GPU_PANEL, x, matrices, index)
    # A panel is made in float32, and rounding it costs more than a narrower product saves.
    return _by_panels(CPU_PANEL, x.astype(jnp.float32), matrices, index)


def _by_panels(size: int, x: Array, matrices: PackedMatrices, index: Array) -> Array:
    tiles = matrices.outputs // OUTPUT_MULTIPLE
    count = -(-tiles // max(1, size // (matrices.inputs * OUTPUT_MULTIPLE)))
    width = -(-tiles // count) * OUTPUT_MULTIPLE
    rows = len(x)
    if rows == 1:  # XLA on a CPU has no fast product for a lone row
        x = jnp.concatenate([x, x])

    def multiply(number: Array, y: Array) -> Array:
        start = number * width  # JAX moves the last panel back to fit, in the slices and the update
        weights = _panel(matrices, index, start, width).astype(x.dtype)
        precision = "highest" if x.dtype == jnp.float32 else None
        part = jnp.dot(x, weights, precision=precision, preferred_element_type=jnp.float32)
        return lax.dynamic_update_slice_in_dim(y, part, start, axis=1)

    blank = zeros_after(x, ShapeDtypeStruct((len(x), matrices.outputs), jnp.float32))
    return lax.fori_loop(0, count, multiply, blank)[:rows]


def _panel(matrices: PackedMatrices, index: Array, start: Array, width: int) -> Array:
    def cut(array: Array) -> Array:
        return lax.dynamic_slice(array, (index, 0, start), (1, array.shape[1], width))[0]

    codes = unpack_codes(cut(matrices.words), matrices.bits)
    if matrices.coding == "float8":
        codes = lax.bitcast_convert_type(codes.astype(jnp.uint8), jnp.float8_e4m3fn)
    values = codes.astype(jnp.float32).reshape(-1, matrices.group_size, width)
    zeros = middle_code(matrices.coding) if matrices.zeros is None else cut(matrices.zeros)[:, None]
    return ((values - zeros) * cut(matrices.scales)[:, None]).reshape(-1, width)
