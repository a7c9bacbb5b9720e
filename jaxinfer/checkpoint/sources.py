"""Weights wherever they are, read one array at a time so that the host never holds the model."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinfer.model.sharding import num_shards, sharding, spread
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor, Weights, describe_weights
from pallas_kernels import Backend

FLOATS = ("float64", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Stored:
    """An array that has not been read yet."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Any]


@dataclass(frozen=True)
class Source:
    """One array of the model, with its axes in the order that they are stored in."""

    axes: tuple[str, ...]
    read: Callable[[], Any]


class PackedSource(Protocol):
    """A quantized weight, which lays itself out on the devices."""

    def place(self, mesh: Mesh, backend: Backend) -> Any: ...


@dataclass(frozen=True)
class WeightSources:
    """Checked against the spec, and named like layers.0.attention.qkv.weight."""

    spec: ModelSpec
    by_name: Mapping[str, Source]
    quantized: Mapping[str, PackedSource] = field(default_factory=dict)

    def load(self, mesh: Mesh, backend: Backend, outputs_first: bool = False) -> Weights:
        def make(name: str, tensor: Tensor) -> Any:
            if name in self.quantized:
                return self.quantized[name].place(mesh, backend)
            return self.place(name, tensor, mesh)

        return build_weights(self.spec, make, outputs_first)

    def place(self, name: str, tensor: Tensor, mesh: Mesh) -> jax.Array:
        """Sends each device its shard. The device transposes it, far faster than NumPy would."""
        source = self.by_name[name]
        array = source.read()
        on_devices = isinstance(array, jax.Array) and (
            not array.is_fully_addressable or not mesh.is_multi_process
        )
        if on_devices:
            sizes = zip(source.axes, array.shape, strict=True)
            even = all(size % num_shards(axis, mesh.shape) == 0 for axis, size in sizes)
            placed = jax.device_put(array, sharding(mesh, *(source.axes if even else ())))
        else:
            array = spread(np.asarray(array), source.axes, tensor.heads, mesh.shape)
            where = sharding(mesh, *source.axes)
            placed = jax.make_array_from_callback(array.shape, where, lambda index: array[index])
        convert = _converter(source.axes, tensor, self.spec.dtype, mesh, spreads=on_devices)
        # Waiting bounds how many unconverted arrays are alive at once.
        return jax.block_until_ready(convert(placed))


def build_weights(
    spec: ModelSpec, make: Callable[[str, Tensor], Any], outputs_first: bool = False
) -> Weights:
    return jax.tree.map_with_path(
        lambda path, tensor: make(dotted(path), tensor), describe_weights(spec, outputs_first)
    )


def tensors_by_name(spec: ModelSpec, outputs_first: bool = False) -> dict[str, Tensor]:
    leaves = jax.tree.leaves_with_path(describe_weights(spec, outputs_first))
    return {dotted(path): leaf for path, leaf in leaves}


def dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def in_own_layout(stored: Mapping[str, Stored], spec: ModelSpec) -> WeightSources:
    """For arrays that are named and shaped as `describe_weights` says."""
    tensors = tensors_by_name(spec)
    if missing := [name for name in tensors if name not in stored]:
        found = "".join(
            f"; they have {name}" for name in sorted(stored.keys() - tensors.keys())[:1]
        )
        raise ValueError(f"the weights lack {len(missing)} arrays, such as {missing[0]}{found}")
    if unknown := stored.keys() - tensors.keys():
        raise ValueError(f"the model has no array called {min(unknown)}")
    for name, tensor in tensors.items():
        require_floats(stored[name])
        if stored[name].shape != tensor.shape:
            raise ValueError(f"{name} has the shape {stored[name].shape}, not {tensor.shape}")
    return WeightSources(spec, {n: Source(t.axes, stored[n].read) for n, t in tensors.items()})


def require_floats(array: Stored) -> None:
    if array.dtype not in FLOATS:
        raise ValueError(
            f"{array.name} is stored as {array.dtype}, which no quantization settings explain"
        )


@functools.lru_cache(maxsize=256)
def _converter(
    stored_axes: tuple[str, ...], tensor: Tensor, dtype: str, mesh: Mesh, spreads: bool
) -> Any:
    def convert(array: jax.Array) -> jax.Array:
        if spreads:
            array = spread(array, stored_axes, tensor.heads, mesh.shape)
        order = [stored_axes.index(axis) for axis in tensor.axes]
        # Always a copy: the caller may change or donate the original.
        return jnp.copy(jnp.transpose(array, order).astype(dtype))

    return jax.jit(convert, out_shardings=sharding(mesh, *tensor.axes))
