"""The product of activations and quantized weights."""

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
    """[tokens, inputs] times one of the stack, accumulated and returned in float32.

    The kernel takes integer codes, 16-bit activations and few tokens; the rest runs on XLA. It cuts
    the inputs into at most `splits` parts; by default, enough to fill the GPU.
    """
    index = jnp.asarray(index, jnp.int32)
    if (
        backend == "xla"
        or matrices.coding == "float8"
        or matrices.group_size < SMALLEST_KERNEL_GROUP
        or x.dtype == jnp.float32
        or len(x) > current_tuning().matmul_max_tokens
    ):
        return xla.product(x, matrices, index)
    from pallas_kernels.quantized_matmul import mosaic

    return mosaic.product(x, matrices, index, backend, splits)
