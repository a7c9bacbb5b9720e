"""How the logical axes of arrays spread over the axes of a mesh.

An axis that the devices do not divide is padded with zeros, and KV heads are repeated when there
are fewer than devices. On one device nothing changes.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxinfer.utils.rounding import cdiv, round_up
from pallas_kernels import SIZE_MULTIPLE

MODEL_AXIS = "model"  # Tensor parallelism splits each layer along this axis of the mesh.
# From logical axes to mesh axes. Every device holds the whole of any other axis.
SHARDING_RULES = {
    "vocab": MODEL_AXIS,
    "heads": MODEL_AXIS,
    "kv_heads": MODEL_AXIS,
    "qk_heads": MODEL_AXIS,
    "qkv_heads": MODEL_AXIS,
    "gated_qkv_heads": MODEL_AXIS,
    "state_heads": MODEL_AXIS,  # A recurrent layer's key heads, each with its value heads.
    "intermediate": MODEL_AXIS,
    # Devices share an expert layer either by slices of every expert, or by whole experts.
    "expert_slices": MODEL_AXIS,
    "parallel_experts": MODEL_AXIS,
    "shards": MODEL_AXIS,  # A quantized weight is a stack of whole matrices, one for each device.
}
# An axis of heads joins these kinds, one after the other. Gates are counted as queries are.
HEAD_AXES = {
    "heads": ("heads",),
    "kv_heads": ("kv_heads",),
    "qk_heads": ("heads", "kv_heads"),
    "qkv_heads": ("heads", "kv_heads", "kv_heads"),
    "gated_qkv_heads": ("heads", "heads", "kv_heads", "kv_heads"),
}
EXPERT_AXES = ("experts", "parallel_experts")
INTERMEDIATE_AXES = ("intermediate", "expert_slices", "whole_intermediate")
PADDING = -1

# The size of each mesh axis, as `Mesh.shape` gives it.
MeshShape = Mapping[str, int]


class HeadCounts(NamedTuple):
    num_heads: int
    num_kv_heads: int

    def along(self, axis: str) -> list[int]:
        """The number of heads of each kind that the axis joins."""
        return [
            self.num_heads if kind == "heads" else self.num_kv_heads for kind in HEAD_AXES[axis]
        ]


class HeadLayout(NamedTuple):
    """For each device, the model's heads that it holds, or PADDING."""

    queries: np.ndarray  # [devices, heads each]
    kv: np.ndarray  # [devices, KV heads each]

    def along(self, axis: str) -> list[np.ndarray]:
        return [self.queries if kind == "heads" else self.kv for kind in HEAD_AXES[axis]]


def tensor_parallel(size: int) -> MeshShape:
    """The shape of a replica's mesh, for sizing arrays before there is one."""
    return {MODEL_AXIS: size}


def tensor_parallel_size(mesh_shape: MeshShape) -> int:
    return mesh_shape[MODEL_AXIS]


def on_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def is_sharded(*axes: str) -> bool:
    """Whether any of the logical axes is split among devices."""
    return any(axis in SHARDING_RULES for axis in axes)


def num_shards(axis: str, mesh_shape: MeshShape) -> int:
    return mesh_shape[SHARDING_RULES[axis]] if is_sharded(axis) else 1


def partition(*axes: str) -> PartitionSpec:
    return PartitionSpec(*map(SHARDING_RULES.get, axes))


def sharding(mesh: Mesh, *axes: str) -> NamedSharding:
    """With no axes, every device has a copy."""
    return NamedSharding(mesh, partition(*axes))


def query_groups(heads: HeadCounts, mesh_shape: MeshShape) -> np.ndarray:
    """For each KV head on each device, where all of its query heads are among the devices' own.

    A KV head that is repeated has only some of them beside each copy. The shape is
    [devices, KV heads each, group size].
    """
    layout = head_layout(heads, mesh_shape)
    held = layout.queries.ravel()
    places = np.flatnonzero(held != PADDING)
    by_kv_head = places[np.argsort(held[places])].reshape(heads.num_kv_heads, -1)
    return by_kv_head[np.maximum(layout.kv, 0)]


def head_layout(heads: HeadCounts, mesh_shape: MeshShape) -> HeadLayout:
    """Gives each device whole KV heads with their queries, so attention never communicates."""
    devices = num_shards("kv_heads", mesh_shape)
    group_size = heads.num_heads // heads.num_kv_heads
    copies = max(1, devices // heads.num_kv_heads)
    queries_per_copy = cdiv(group_size, copies)
    source, copy = np.divmod(np.arange(round_up(heads.num_kv_heads * copies, devices)), copies)
    member = copy[:, None] * queries_per_copy + np.arange(queries_per_copy)
    is_real = source < heads.num_kv_heads
    has_query = is_real[:, None] & (member < group_size)
    queries = np.where(has_query, source[:, None] * group_size + member, PADDING)
    kv = np.where(is_real, source, PADDING)
    return HeadLayout(queries.reshape(devices, -1), kv.reshape(devices, -1))


def source_indices(
    axis: str, size: int, heads: HeadCounts | None, mesh_shape: MeshShape
) -> np.ndarray:
    """Where each entry of a spread axis comes from in the plain one."""
    if axis not in HEAD_AXES:
        multiple = num_shards(axis, mesh_shape)
        if axis == "expert_slices" and size % SIZE_MULTIPLE == 0:
            multiple *= SIZE_MULTIPLE  # The kernel then takes each slice, as it takes the whole.
        padding = round_up(size, multiple) - size
        return np.pad(np.arange(size), (0, padding), constant_values=PADDING)
    if heads is None:
        raise ValueError(f"a tensor with the axis {axis!r} needs its `heads`")
    firsts = np.cumsum([0, *heads.along(axis)[:-1]])
    kinds = zip(firsts, head_layout(heads, mesh_shape).along(axis), strict=True)
    by_device = [np.where(held == PADDING, PADDING, first + held) for first, held in kinds]
    return np.concatenate(by_device, axis=1).ravel()


def describe_spread(
    axes: tuple[str, ...], shape: tuple[int, ...], heads: HeadCounts | None, dtype: str, mesh: Mesh
) -> jax.ShapeDtypeStruct:
    """The shape and the sharding that an array has once it is spread over the mesh."""
    sizes = zip(axes, shape, strict=True)
    padded = [len(source_indices(axis, size, heads, mesh.shape)) for axis, size in sizes]
    return jax.ShapeDtypeStruct(padded, dtype, sharding=sharding(mesh, *axes))


def spread(
    array: Any, axes: tuple[str, ...], heads: HeadCounts | None, mesh_shape: MeshShape
) -> Any:
    """Pads and reorders a NumPy or JAX array so that an even split gives each device its part."""
    numpy = array.__array_namespace__()
    for position, axis in enumerate(axes):
        sources = source_indices(axis, array.shape[position], heads, mesh_shape)
        if not np.array_equal(sources, np.arange(array.shape[position])):
            padding = (sources == PADDING).reshape(-1, *[1] * (array.ndim - position - 1))
            taken = numpy.take(array, np.maximum(sources, 0), axis=position)
            array = numpy.where(padding, numpy.zeros((), array.dtype), taken)
    return array
