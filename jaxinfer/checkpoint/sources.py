"""Places weights on the devices one at a time, so that the host never holds the whole model.

A weight's source knows how to read it, whether from files or from a caller's arrays.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinfer.model.sharding import num_shards, on_cpu, sharding, spread
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor, Weights, describe_weights

FLOAT_DTYPES = ("float64", "float32", "float16", "bfloat16")
NOT_GIVEN = -1
CPU_ALIGNMENT = 64


@dataclass(frozen=True)
class StoredTensor:
    """A checkpoint's tensor, under its stored name. Its data is not read until `read` is called."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Any]


@dataclass(frozen=True)
class DenseSource:
    """One unquantized weight of the model, with its axes in the order that they are stored in."""

    axes: tuple[str, ...]
    read: Callable[[], Any]


@dataclass(frozen=True)
class PartialSource(DenseSource):
    """Some rows of a weight, such as the queries of a fused qkv. It reads [rows, *input axes]."""

    # For each expert and output of the weight, its row in what is read, or NOT_GIVEN.
    rows: np.ndarray
    num_rows: int


class PackedSource(Protocol):
    """A quantized weight, which lays itself out on the devices."""

    def place(self, mesh: Mesh) -> Any: ...


@dataclass(frozen=True)
class WeightSources:
    """The sources of a model's weights, already checked against the spec.

    A checkpoint has every weight, and an update may have only some. The keys are paths in the
    tree of weights, such as "layers.0.attention.qkv.weight".
    """

    spec: ModelSpec
    by_name: Mapping[str, DenseSource]  # The weights that are not quantized.
    quantized: Mapping[str, PackedSource] = field(default_factory=dict)

    @property
    def whole_names(self) -> set[str]:
        """The dense weights that are given in full, so that `replace` needs no old value."""
        sources = self.by_name.items()
        return {name for name, source in sources if not isinstance(source, PartialSource)}

    def load(self, mesh: Mesh, outputs_first: bool = False) -> Weights:
        if self.quantized:  # These read by themselves, and readers are not safe across threads.
            return build_weights(self.spec, functools.partial(self.make, mesh=mesh), outputs_first)
        names = list(tensors_by_name(self.spec))
        next_name = dict(pairwise(names))
        with ThreadPoolExecutor(1, thread_name_prefix="read") as reader:
            reading = {names[0]: reader.submit(self.by_name[names[0]].read)}

            def make(name: str, tensor: Tensor) -> jax.Array:
                """The next weight is read while this one is placed."""
                if following := next_name.get(name):
                    reading[following] = reader.submit(self.by_name[following].read)
                array = reading.pop(name).result()
                return self._place_array(array, self.by_name[name], tensor, mesh)

            return build_weights(self.spec, make, outputs_first)

    def make(self, name: str, tensor: Tensor, mesh: Mesh) -> Any:
        if name in self.quantized:
            return self.quantized[name].place(mesh)
        return self.place(name, tensor, mesh)

    def place(self, name: str, tensor: Tensor, mesh: Mesh) -> jax.Array:
        """Reads one dense weight and sends each device its shard."""
        source = self.by_name[name]
        return self._place_array(source.read(), source, tensor, mesh)

    def _place_array(
        self, array: Any, source: DenseSource, tensor: Tensor, mesh: Mesh
    ) -> jax.Array:
        """The devices transpose and cast it, far faster than NumPy would."""
        is_on_devices = isinstance(array, jax.Array) and (
            not array.is_fully_addressable or not mesh.is_multi_process
        )
        if is_on_devices:
            sizes = zip(source.axes, array.shape, strict=True)
            splits_evenly = all(size % num_shards(axis, mesh.shape) == 0 for axis, size in sizes)
            placed = jax.device_put(array, sharding(mesh, *(source.axes if splits_evenly else ())))
        else:
            array = spread(np.asarray(array), source.axes, tensor.heads, mesh.shape)
            array = _aligned_copy(array) if on_cpu(mesh) else array
            placed = jax.make_array_from_callback(
                array.shape, sharding(mesh, *source.axes), lambda index: array[index]
            )
        dtype = tensor.dtype or self.spec.dtype
        if is_on_devices or (source.axes, array.dtype) != (tensor.axes, jnp.dtype(dtype)):
            placed = _converter(source.axes, tensor, dtype, mesh, is_on_devices)(placed)
        # Waiting bounds how many unconverted arrays are alive at once.
        return jax.block_until_ready(placed)

    def replace(self, name: str, tensor: Tensor, mesh: Mesh, old: jax.Array) -> jax.Array:
        """Returns a new array for the weight, with `old`'s values in rows that are not given."""
        source = self.by_name[name]
        if not isinstance(source, PartialSource):
            return self.place(name, tensor, mesh)
        shape = (source.num_rows, *(tensor.sizes[axis] for axis in tensor.input_axes))
        given = self.place(name, dataclasses.replace(tensor, axes=source.axes, shape=shape), mesh)
        # `spread` pads with zeros, which must come to mean NOT_GIVEN.
        rows = spread(source.rows - NOT_GIVEN, tensor_row_axes(tensor), tensor.heads, mesh.shape)
        rows = (rows + NOT_GIVEN).astype(np.int32)
        placed = jax.make_array_from_callback(rows.shape, sharding(mesh), lambda index: rows[index])
        return jax.block_until_ready(_row_replacer(tensor, mesh)(old, given, placed))


def tensor_row_axes(tensor: Tensor) -> tuple[str, ...]:
    """The axes that torch stores before the inputs: the experts, if any, and the outputs."""
    return tuple(axis for axis in tensor.axes if axis not in tensor.input_axes)


def build_weights(
    spec: ModelSpec, make: Callable[[str, Tensor], Any], outputs_first: bool = False
) -> Weights:
    """Builds the tree of weights by calling `make(name, description)` for each."""
    return jax.tree.map_with_path(
        lambda path, tensor: make(dotted_path(path), tensor), describe_weights(spec, outputs_first)
    )


def tensors_by_name(spec: ModelSpec, outputs_first: bool = False) -> dict[str, Tensor]:
    """Returns the description of each weight, by its dotted path in the tree."""
    leaves = jax.tree.leaves_with_path(describe_weights(spec, outputs_first))
    return {dotted_path(path): leaf for path, leaf in leaves}


def dotted_path(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def in_native_layout(
    stored: Mapping[str, StoredTensor], spec: ModelSpec, needs_all: bool = True
) -> WeightSources:
    """Checks tensors that should already be named and shaped as `describe_weights` says."""
    tensors = tensors_by_name(spec)
    if not needs_all:
        tensors = {name: tensor for name, tensor in tensors.items() if name in stored}
    unknown = stored.keys() - tensors.keys()
    if missing := [name for name in tensors if name not in stored]:
        found = f"; they have {min(unknown)}" if unknown else ""
        raise ValueError(f"the weights lack {len(missing)} arrays, such as {missing[0]}{found}")
    if unknown:
        raise ValueError(f"the model has no array called {min(unknown)}")
    for name, tensor in tensors.items():
        require_floats(stored[name])
        if stored[name].shape != tensor.shape:
            raise ValueError(f"{name} has the shape {stored[name].shape}, not {tensor.shape}")
    sources = {
        name: DenseSource(tensor.axes, stored[name].read) for name, tensor in tensors.items()
    }
    return WeightSources(spec, sources)


def require_floats(array: StoredTensor) -> None:
    if array.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"{array.name} is stored as {array.dtype}, which no quantization settings explain"
        )


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    """A CPU device adopts such memory as it is. NumPy asks for huge pages, and XLA would not."""
    memory = np.empty(array.nbytes + CPU_ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % CPU_ALIGNMENT
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@functools.lru_cache(maxsize=256)
def _converter(
    stored_axes: tuple[str, ...], tensor: Tensor, dtype: str, mesh: Mesh, needs_spread: bool
) -> Any:
    """Returns a program that gives an array the model's order of axes, dtype and sharding."""

    def convert(array: jax.Array) -> jax.Array:
        if needs_spread:
            array = spread(array, stored_axes, tensor.heads, mesh.shape)
        order = [stored_axes.index(axis) for axis in tensor.axes]
        # A caller may change or donate a device array of theirs, so this always copies.
        return jnp.copy(jnp.transpose(array, order).astype(dtype))

    return jax.jit(convert, out_shardings=sharding(mesh, *tensor.axes))


@functools.lru_cache(maxsize=256)
def _row_replacer(tensor: Tensor, mesh: Mesh) -> Any:
    axes = (*tensor_row_axes(tensor), *tensor.input_axes)
    order = [axes.index(axis) for axis in tensor.axes]

    def replace_rows(old: jax.Array, given: jax.Array, rows: jax.Array) -> jax.Array:
        is_given = (rows != NOT_GIVEN).reshape(*rows.shape, *[1] * len(tensor.input_axes))
        return jnp.where(is_given.transpose(order), given[rows].transpose(order), old)

    return jax.jit(replace_rows, out_shardings=sharding(mesh, *tensor.axes))
