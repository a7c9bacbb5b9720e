"""A linear layer's matmul, whether its weight is an array or is quantized and packed."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxinfer.model.matmul import matmul
from jaxinfer.model.sharding import MODEL_AXIS, is_sharded, partition
from jaxinfer.model.weights import Linear
from pallas_kernels import Backend, PackedMatrices, quantized_matmul


def _static(**options: Any) -> Any:
    return struct.field(pytree_node=False, **options)


@struct.dataclass
class Part:
    """Consecutive outputs that were quantized alike. Queries, keys and values need not be."""

    matrices: PackedMatrices | Float[Array, "stack inputs outputs"]
    order: Int[Array, "stack inputs"] | None  # It sorts inputs whose groups were scattered.
    outputs: int = _static()  # The matrices may be padded beyond these.

    def multiply(self, x: Float[Array, "tokens inputs"], index: Array, backend: Backend) -> Array:
        if self.order is not None:
            x = x[:, self.order[index]]
        if not isinstance(self.matrices, PackedMatrices):
            return matmul(x, self.matrices[index], (1,), (0,))
        x = jnp.pad(x, ((0, 0), (0, self.matrices.inputs - x.shape[1])))
        return quantized_matmul(x, self.matrices, index, backend)[:, : self.outputs]


@struct.dataclass
class PackedWeight:
    """Each device has whole matrices of its own, stacked by expert."""

    parts: tuple[Part, ...]
    input_axes: tuple[str, ...] = _static()
    output_axes: tuple[str, ...] = _static()
    output_shape: tuple[int, ...] = _static()  # The shape of one device's outputs.
    dtype: str = _static()  # The dtype of the activations.
    backend: Backend = _static()
    mesh: Mesh | None = _static(default=None)  # None for one device's shard
    expert: Array | None = None

    def __getitem__(self, expert: Array) -> "PackedWeight":
        """One expert of a device's shard. The matmul reads it where it lies."""
        return dataclasses.replace(self, mesh=None, expert=expert)

    def multiply(
        self, x: Float[Array, "tokens *inputs"], all_reduce_dtype: str = "float32"
    ) -> Float[Array, "tokens *outputs"]:
        x = x.astype(self.dtype)
        if self.mesh is None:
            return self._multiply_shard(x)

        def on_device(shard: PackedWeight, x: Array) -> Array:
            y = shard._multiply_shard(x)
            is_partial = is_sharded(*self.input_axes)
            return all_reduce(y, all_reduce_dtype) if is_partial else y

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

    def _multiply_shard(self, x: Array) -> Array:
        index = jnp.int32(0) if self.expert is None else self.expert
        outputs = [part.multiply(x.reshape(len(x), -1), index, self.backend) for part in self.parts]
        return jnp.concatenate(outputs, axis=1).reshape(len(x), *self.output_shape)


def all_reduce(partial_sums: Array, dtype: str) -> Array:
    """Sum over the devices of a `shard_map`, which send each other `dtype`. It returns float32."""
    return lax.psum(partial_sums.astype(dtype), MODEL_AXIS).astype(jnp.float32)


def project(
    linear: Linear, x: Float[Array, "tokens *inputs"], result_dtype: str = "float32"
) -> Float[Array, "tokens *outputs"]:
    """The layer's output in float32. It may pass through `result_dtype`, to move fewer bytes."""
    if isinstance(linear.weight, PackedWeight):
        y = linear.weight.multiply(x, result_dtype)
    elif linear.outputs_first:
        # Given more than two axes, XLA would copy the weight.
        outputs = linear.weight.shape[: 1 - x.ndim]
        matrix = linear.weight.reshape(math.prod(outputs), -1)
        y = matmul(x.reshape(len(x), -1), matrix, (1,), (1,), result_dtype)
        y = y.reshape(len(x), *outputs)
    else:
        input_axes = tuple(range(1, x.ndim))
        y = matmul(x, linear.weight, input_axes, tuple(range(x.ndim - 1)), result_dtype)
    return y if linear.bias is None else y + linear.bias
