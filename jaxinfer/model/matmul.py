"""Matmuls and their dtypes. Activations between them are float32, whatever the weights are."""

import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array

from jaxinfer.model.sharding import tensor_parallel_size
from jaxinfer.model.spec import ModelSpec
from pallas_kernels import dense_loop, dense_loop_takes, for_cpu, in_fixed_blocks


def transfer_dtype(spec: ModelSpec) -> str:
    """The dtype in which a large matmul result goes to memory, or to other devices.

    On a GPU, bfloat16 halves that traffic. Float16 stays in float32, because no norm bounds these
    results and they can overflow it. A CPU gains nothing, since it computes in float32.
    """
    return "bfloat16" if spec.dtype == "bfloat16" and not for_cpu() else "float32"


def all_reduce_dtype(spec: ModelSpec, mesh: Mesh) -> str:
    """The dtype of the devices' partial sums. A lone device sends nothing, and so never rounds."""
    return transfer_dtype(spec) if tensor_parallel_size(mesh.shape) > 1 else "float32"


def library_matmul(
    spec: ModelSpec,
    x: Array,
    weight: Array,
    input_axes: tuple[int, ...],
    result_dtype: str = "float32",
) -> Array:
    """XLA's matmul of [tokens, *inputs] activations with those axes of a dense weight."""

    def multiply(rows: Array) -> Array:
        return matmul(rows, weight, tuple(range(1, x.ndim)), input_axes, result_dtype)

    return in_fixed_blocks(multiply, x) if spec.batch_invariant else multiply(x)


def outputs_first_matmul(
    spec: ModelSpec, x: Array, matrix: Array, result_dtype: str = "float32"
) -> Array:
    """The matmul of [tokens, inputs] activations with a dense [outputs, inputs] weight."""
    if spec.reorders_sums and dense_loop_takes(x, matrix):
        return dense_loop(x, matrix)
    return library_matmul(spec, x, matrix, (1,), result_dtype)


def matmul_by_head(spec: ModelSpec, subscripts: str, x: Array, weight: Array) -> Array:
    """An einsum of [tokens, heads, size] activations with a matrix for each head."""

    def multiply(rows: Array) -> Array:
        precision = "highest" if weight.dtype == jnp.float32 else None
        # XLA sums the matmul of a lone row in another order.
        padded = jnp.concatenate([rows, rows]) if len(rows) == 1 else rows
        return jnp.einsum(
            subscripts, padded, weight, precision=precision, preferred_element_type="float32"
        )[: len(rows)]

    x = x.astype(weight.dtype)
    return in_fixed_blocks(multiply, x) if spec.batch_invariant else multiply(x)


def matmul(
    x: Array,
    weight: Array,
    x_axes: tuple[int, ...],
    weight_axes: tuple[int, ...],
    result_dtype: str = "float32",
) -> Array:
    """A matmul that is written, and summed over devices, in `result_dtype`. It returns float32."""
    rows = len(x)
    if rows == 1:
        # For a lone row, XLA on a CPU converts the whole weight to float32: five times slower.
        x = jnp.concatenate([x, x])
    return lax.dot_general(
        x.astype(weight.dtype),
        weight,
        ((x_axes, weight_axes), ((), ())),
        # A GPU would otherwise round float32 operands to 10 bits.
        precision="highest" if weight.dtype == jnp.float32 else None,
        preferred_element_type=result_dtype,
    )[:rows].astype(jnp.float32)
