"""The matmul of activations with quantized weights (W4A16, W8A16 and FP8 weights)."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.gpu.tuning import current_tuning
from pallas_kernels.options import Backend
from pallas_kernels.quantized_matmul import xla
from pallas_kernels.quantized_matmul.matrix import PackedMatrices

SMALLEST_KERNEL_GROUP = 16


def quantized_matmul(
    x: Array,
    matrices: PackedMatrices,
    index: Array | int = 0,
    backend: Backend = "xla",
    splits: int | None = None,
) -> Array:
    """Return `x @ matrices[index]` for [tokens, inputs] activations, in float32.

    The kernel handles integer codes with 16-bit activations and few tokens. Every other case runs
    on XLA. The kernel splits the input dimension into at most `splits` parts (split-K): by default,
    enough to fill the GPU.
    """
    index = jnp.asarray(index, jnp.int32)
    if (
        backend == "xla"
        or matrices.coding == "float8"
        or matrices.group_size < SMALLEST_KERNEL_GROUP
        or x.dtype == jnp.float32
        or len(x) > current_tuning().matmul_max_tokens
    ):
        return xla.matmul(x, matrices, index)
    from pallas_kernels.quantized_matmul import mosaic

    return mosaic.matmul(x, matrices, index, backend, splits)
