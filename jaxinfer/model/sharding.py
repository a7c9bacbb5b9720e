"""How logical axes spread over the devices of a mesh.

Axes that the devices do not divide are padded with zeros, and KV heads are repeated when there are
fewer than devices. On one device nothing changes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxinfer.model.spec import ModelSpec

MODEL_AXIS = "model"
SHARDED_AXES = frozenset({"vocab", "qkv_heads", "heads", "kv_heads", "hidden", "shares"})
PADDING = -1


def partition(*axes: str) -> PartitionSpec:
    return PartitionSpec(*(MODEL_AXIS if axis in SHARDED_AXES else None for axis in axes))


def sharding(mesh: Mesh, *axes: str) -> NamedSharding:
    """With no axes: a copy on every device."""
    return NamedSharding(mesh, partition(*axes))


@dataclass(frozen=True)
class HeadLayout:
    """For each device, the model's heads that it holds, or PADDING."""

    queries: np.ndarray  # [devices, heads each]
    kv: np.ndarray  # [devices, KV heads each]


def head_layout(spec: ModelSpec, devices: int) -> HeadLayout:
    group = spec.heads // spec.kv_heads
    copies = max(1, devices // spec.kv_heads)
    share = -(-group // copies)  # of a KV head's queries, for each of its copies
    source, copy = np.divmod(np.arange(_round_up(spec.kv_heads * copies, devices)), copies)
    member = copy[:, None] * share + np.arange(share)
    real = source < spec.kv_heads
    queries = np.where(real[:, None] & (member < group), source[:, None] * group + member, PADDING)
    kv = np.where(real, source, PADDING)
    return HeadLayout(queries.reshape(devices, -1), kv.reshape(devices, -1))


def source_indices(axis: str, size: int, spec: ModelSpec, devices: int) -> np.ndarray:
    """Where each entry of a spread axis comes from in the plain one."""
    if axis not in SHARDED_AXES:
        return np.arange(size)
    if axis in ("vocab", "hidden"):
        padding = _round_up(size, devices) - size
        return np.pad(np.arange(size), (0, padding), constant_values=PADDING)
    heads = head_layout(spec, devices)
    if axis == "heads":
        return heads.queries.ravel()
    keys, values = (
        np.where(heads.kv == PADDING, PADDING, heads.kv + first)
        for first in (spec.heads, spec.heads + spec.kv_heads)
    )
    return np.concatenate([heads.queries, keys, values], axis=1).ravel()


def spread(array: Any, axes: tuple[str, ...], spec: ModelSpec, devices: int) -> Any:
    """Pads and reorders a NumPy or JAX array so that an even split gives each device its part."""
    numpy = array.__array_namespace__()
    for position, axis in enumerate(axes):
        sources = source_indices(axis, array.shape[position], spec, devices)
        if not np.array_equal(sources, np.arange(array.shape[position])):
            padding = (sources == PADDING).reshape(-1, *[1] * (array.ndim - position - 1))
            taken = numpy.take(array, np.maximum(sources, 0), axis=position)
            array = numpy.where(padding, numpy.zeros((), array.dtype), taken)
    return array


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
