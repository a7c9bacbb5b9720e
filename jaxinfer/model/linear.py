"""A linear layer's matmul, whether its weight is an array or is quantized and packed."""

import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxinfer.model.collectives import all_reduce
from jaxinfer.model.matmul import library_matmul, outputs_first_matmul
from jaxinfer.model.sharding import is_sharded, partition, tensor_parallel_size
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Linear
from pallas_kernels import Matrices, PackedMatrices, matmul


def _static(**options: Any) -> Any:
    return struct.field(pytree_node=False, **options)


@struct.dataclass
class Part:
    """Consecutive outputs that were quantized alike. Queries, keys and values need not be."""

    matrices: Matrices
    order: Int[Array, "stack inputs"] | None  # It sorts inputs whose groups were scattered.
    outputs: int = _static()  # The matrices may be padded beyond these.

    def multiply(self, spec: ModelSpec, x: Float[Array, "tokens inputs"], dtype: str) -> Array:
        if self.order is not None:
            x = x[:, self.order[0]]
        needs_kernel = spec.batch_invariant or isinstance(self.matrices, PackedMatrices)
        backend = spec.matmul_backend if needs_kernel else "xla"
        y = matmul(
            x,
            self.matrices,
            backend,
            batch_invariant=spec.batch_invariant,
            result_dtype=dtype,
            reorders_sums=spec.reorders_sums,
        )
        return y[:, : self.outputs]


@struct.dataclass
class PackedWeight:
    """Each device has whole matrices of its own, stacked by expert."""

    parts: tuple[Part, ...]
    input_axes: tuple[str, ...] = _static()
    output_axes: tuple[str, ...] = _static()
    output_shape: tuple[int, ...] = _static()  # The shape of one device's outputs.
    mesh: Mesh | None = _static(default=None)  # None for one device's shard

    def multiply(
        self, spec: ModelSpec, x: Float[Array, "tokens *inputs"], result_dtype: str = "float32"
    ) -> Float[Array, "tokens *outputs"]:
        x = x.astype(spec.dtype)
        if self.mesh is None:
            return self._multiply_shard(spec, x, result_dtype)

        def on_device(shard: PackedWeight, x: Array) -> Array:
            y = shard._multiply_shard(spec, x, result_dtype)
            is_partial = is_sharded(*self.input_axes)
            return all_reduce(y, result_dtype, spec.batch_invariant) if is_partial else y

        # Reordered inputs may come from any device.
        reordered = any(part.order is not None for part in self.parts)
        inputs = partition() if reordered else partition("tokens", *self.input_axes)
        return jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(partition("shards"), inputs),
            out_specs=partition("tokens", *self.output_axes),
            check_vma=False,
        )(self, x)

    def _multiply_shard(self, spec: ModelSpec, x: Array, dtype: str) -> Array:
        outputs = [part.multiply(spec, x.reshape(len(x), -1), dtype) for part in self.parts]
        return jnp.concatenate(outputs, axis=1).reshape(len(x), *self.output_shape)


class LinearAdapter(Protocol):
    """A pytree that changes a linear layer's output, as LoRA does."""

    def apply(self, spec: ModelSpec, mesh: Mesh, x: Array, y: Array) -> Array:
        """Takes the layer's input, and its output before the bias. Returns the new output."""


def project(
    spec: ModelSpec,
    mesh: Mesh,
    linear: Linear,
    x: Float[Array, "tokens *inputs"],
    result_dtype: str = "float32",
) -> Float[Array, "tokens *outputs"]:
    """The layer's output in float32. It may pass through `result_dtype`, to move fewer bytes."""
    if isinstance(linear.weight, PackedWeight):
        y = linear.weight.multiply(spec, x, result_dtype)
    elif linear.outputs_first:
        # Given more than two axes, XLA would copy the weight.
        outputs = linear.weight.shape[: 1 - x.ndim]
        matrix = linear.weight.reshape(math.prod(outputs), -1)
        y = outputs_first_matmul(spec, x.reshape(len(x), -1), matrix, result_dtype)
        y = y.reshape(len(x), *outputs)
    elif spec.batch_invariant:
        y = _project_invariant(spec, mesh, linear, x.astype(spec.dtype), result_dtype)
    else:
        y = library_matmul(spec, x, linear.weight, tuple(range(x.ndim - 1)), result_dtype)
    if linear.adapter is not None:
        y = linear.adapter.apply(spec, mesh, x, y)
    return y if linear.bias is None else y + linear.bias


def _project_invariant(spec: ModelSpec, mesh: Mesh, linear: Linear, x: Array, dtype: str) -> Array:
    """Each device multiplies its shard itself, so that neither cuBLAS nor NCCL orders a sum."""

    def multiply(weight: Array, x: Array) -> Array:
        output_shape = weight.shape[x.ndim - 1 :]
        outputs = math.prod(output_shape)
        part = Part(weight.reshape(1, -1, outputs), None, outputs)
        return part.multiply(spec, x.reshape(len(x), -1), dtype).reshape(len(x), *output_shape)

    if tensor_parallel_size(mesh.shape) == 1:
        return multiply(linear.weight, x)

    def on_device(weight: Array, x: Array) -> Array:
        y = multiply(weight, x)
        return all_reduce(y, dtype, batch_invariant=True) if is_sharded(*linear.input_axes) else y

    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(
            partition(*linear.input_axes, *linear.output_axes),
            partition("tokens", *linear.input_axes),
        ),
        out_specs=partition("tokens", *linear.output_axes),
        check_vma=False,
    )(linear.weight, x)
