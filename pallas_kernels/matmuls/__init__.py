"""Matmuls of activations with a stack of matrices: quantized, batch-invariant, and grouped.

One kernel serves them all. It takes 16-bit activations, which are never quantized, and sums in
float32.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.matmuls import few_rows, xla
from pallas_kernels.matmuls.groups import RowTiles
from pallas_kernels.matmuls.packed import SIZE_MULTIPLE, Matrices, PackedMatrices, kernel_takes
from pallas_kernels.options import Backend, Gate

# A dense matrix with fewer outputs, such as a router's, is cheap to pad for the kernel.
NARROW = 256


def matmul(
    x: Array,
    matrices: Matrices,
    backend: Backend = "xla",
    *,
    batch_invariant: bool = False,
    result_dtype: DTypeLike = "float32",
    splits: int | None = None,
    reorders_sums: bool = False,
) -> Array:
    """Return `x @ matrices[0]` for [tokens, inputs] activations, in float32.

    The result may pass through `result_dtype`, to move fewer bytes. With `batch_invariant`, a row
    is summed in one order however many rows there are. Otherwise the kernel splits the inputs into
    at most `splits` parts (split-K): by default, enough to fill the GPU. `reorders_sums` is as in
    `AttentionOptions`.
    """
    x = _pad_inputs(x, matrices)
    if (
        reorders_sums
        and isinstance(matrices, PackedMatrices)
        and few_rows.packed_loop_takes(x, matrices)
    ):
        return few_rows.packed_loop(x, matrices)
    outputs = matrices.shape[2]
    padded = matrices
    if outputs < NARROW and not isinstance(matrices, PackedMatrices):
        padded = jnp.pad(matrices, ((0, 0), (0, 0), (0, -outputs % SIZE_MULTIPLE)))
    if not kernel_takes(padded, backend):
        return xla.matmul(x, matrices, batch_invariant)
    from pallas_kernels.matmuls import mosaic

    splits = 1 if batch_invariant else splits
    return mosaic.matmul(x, padded, backend, result_dtype, splits)[:, :outputs]


def grouped_matmul(
    x: Array,
    matrices: Matrices,
    tiles: RowTiles,
    backend: Backend = "xla",
    *,
    bias: Array | None = None,
    gate: Gate | None = None,
    result_dtype: DTypeLike = "float32",
) -> Array:
    """Multiply each tile of the [rows, inputs] activations by its matrix, and add its bias.

    `gate` then joins the two halves of the outputs, which must be multiples of `SIZE_MULTIPLE`.
    The rows of unused tiles are unspecified. The kernel is always batch-invariant, and only the XLA
    version has gradients.
    """
    if gate and matrices.shape[2] % (2 * SIZE_MULTIPLE):
        raise ValueError(f"{matrices.shape[2]} outputs have no halves that a gate can join")
    x = _pad_inputs(x, matrices)
    if not kernel_takes(matrices, backend):
        return xla.grouped_matmul(x, matrices, tiles, bias, gate, result_dtype)
    from pallas_kernels.matmuls import mosaic

    return mosaic.grouped_matmul(x, matrices, tiles, backend, bias, gate, result_dtype)


def _pad_inputs(x: Array, matrices: Matrices) -> Array:
    """Packed matrices have rows of zeros if their inputs are no multiple of `SIZE_MULTIPLE`."""
    missing = matrices.shape[1] - x.shape[1]
    return jnp.pad(x, ((0, 0), (0, missing))) if missing else x
