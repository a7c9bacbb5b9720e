"""Which stored tensors make up a weight, by a family's `tensor_names`.

One weight may be fused from several stored tensors, its parts: q_proj, k_proj and v_proj, for
example, or a tensor for each expert.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate, cycle
from typing import Any

import numpy as np

from jaxinfer.checkpoint.sources import (
    NOT_GIVEN,
    DenseSource,
    PartialSource,
    StoredTensor,
    require_floats,
    tensor_row_axes,
)
from jaxinfer.model.family import Family, Rearranged
from jaxinfer.model.sharding import HEAD_AXES
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor

_ARRAY = re.compile(r"(?:layers\.(\d+)\.)?(.*?)(?:\.(weight|bias))?")


@dataclass(frozen=True)
class Parts:
    """One way in which a checkpoint may store a weight."""

    names: list[str]  # They are listed expert by expert.
    num_rows: list[int]  # Of each part of one expert.
    # For each of the weight's outputs, its row among the joined parts. None means the same row.
    order: np.ndarray | None
    inputs_first: bool
    is_stacked: bool  # Whether each tensor holds all experts.


def ways_to_store(name: str, tensor: Tensor, spec: ModelSpec, family: Family) -> list[Parts]:
    """`name` is the weight's path, such as "layers.0.attention.qkv.weight"."""
    match = _ARRAY.fullmatch(name)
    assert match
    layer, array, param = match.groups()
    ways = family.tensor_names.get(f"{array}.{param}") or family.tensor_names.get(array)
    if not ways:
        raise ValueError(f"the family's tensor names lack {array!r}")
    if callable(ways):
        ways = ways(spec.layers[int(layer)] if layer else spec)
    if isinstance(ways, str):
        raise ValueError(f"the tensor names of {array!r} should be a list, as in [{ways!r}]")
    prefix = f"{family.layer_prefix}.{layer}." if layer else ""
    found = [_parts_of(way, tensor, prefix, param) for way in ways]
    return sorted(found, key=lambda parts: parts.is_stacked)


def dense_source(parts: Parts, stored: list[StoredTensor], tensor: Tensor) -> DenseSource:
    """Checks the shapes of the tensors that make up a weight, and returns how to read it."""
    for part, num_rows in zip(stored, cycle(parts.num_rows)):
        _check_part(part, stored_shape(parts, tensor, num_rows))
    axes = (*tensor_row_axes(tensor), *tensor.input_axes)

    def read() -> Any:
        joined = _join(_read_parts(parts, stored, tensor), axis=int(parts.is_stacked))
        if parts.order is not None:
            joined = joined.reshape(_num_experts(tensor), sum(parts.num_rows), -1)[:, parts.order]
        return joined.reshape([tensor.sizes[axis] for axis in axes])

    return DenseSource(axes, read)


def partial_source(
    parts: Parts, stored: Mapping[str, StoredTensor], tensor: Tensor
) -> PartialSource:
    """Like `dense_source`, for a weight of which `stored` has only some parts."""
    rows = np.full((_num_experts(tensor), sum(parts.num_rows)), NOT_GIVEN)
    given = []
    num_given_rows = 0
    for name, place in places_of_parts(parts).items():
        if name in stored:
            held = rows[place]
            _check_part(stored[name], stored_shape(parts, tensor, held.shape[1]))
            rows[place] = num_given_rows + np.arange(held.size).reshape(held.shape)
            num_given_rows += held.size
            given.append(stored[name])
    if parts.order is not None:
        rows = rows[:, parts.order]
    inputs = [tensor.sizes[axis] for axis in tensor.input_axes]

    def read() -> Any:
        return _join([array.reshape(-1, *inputs) for array in _read_parts(parts, given, tensor)], 0)

    rows = rows.reshape([tensor.sizes[axis] for axis in tensor_row_axes(tensor)])
    return PartialSource(("rows", *tensor.input_axes), read, rows, num_given_rows)


def stored_part(
    parts: Parts, place: tuple[slice, slice], weight: np.ndarray, tensor: Tensor
) -> np.ndarray:
    """Undoes `dense_source` for one stored tensor. Rows that are another weight's are zero."""
    experts, rows = place
    axes = (*tensor_row_axes(tensor), *tensor.input_axes)
    weight = weight.transpose([tensor.axes.index(axis) for axis in axes])
    if tensor.has_experts:
        weight = weight[experts]
    num_outputs = math.prod(tensor.sizes[axis] for axis in tensor.output_axes)
    weight = weight.reshape(len(weight) if tensor.has_experts else 1, num_outputs, -1)
    if parts.order is None:
        part = weight[:, rows]
    else:
        is_held = (rows.start <= parts.order) & (parts.order < rows.stop)
        part = np.zeros((len(weight), rows.stop - rows.start, weight.shape[2]), weight.dtype)
        part[:, parts.order[is_held] - rows.start] = weight[:, is_held]
    part = part.swapaxes(1, 2) if parts.inputs_first else part
    return part.reshape(stored_shape(parts, tensor, rows.stop - rows.start))


def places_of_parts(parts: Parts) -> dict[str, tuple[slice, slice]]:
    """Where each stored tensor lies in the joined parts, which are [experts, rows]."""
    ends = list(accumulate(parts.num_rows))
    places = {}
    for index, name in enumerate(parts.names):
        expert, part = divmod(index, len(ends))
        experts = slice(None) if parts.is_stacked else slice(expert, expert + 1)
        places[name] = (experts, slice(ends[part] - parts.num_rows[part], ends[part]))
    return places


def stored_shape(parts: Parts, tensor: Tensor, num_rows: int) -> list[int]:
    """Torch flattens the input axes into one, and the outputs too. Stacked experts keep theirs."""
    experts = tensor.shape[:1] if parts.is_stacked else ()
    if not tensor.input_axes:
        return [*experts, num_rows]
    num_inputs = math.prod(tensor.sizes[axis] for axis in tensor.input_axes)
    matrix = [num_inputs, num_rows] if parts.inputs_first else [num_rows, num_inputs]
    return [*experts, *matrix]


def _check_part(part: StoredTensor, expected: list[int]) -> None:
    require_floats(part)
    if _without_ones(part.shape) != _without_ones(expected):
        raise ValueError(
            f"{part.name} has the shape {list(part.shape)}, but config.json implies {expected}"
        )


def _read_parts(parts: Parts, stored: list[StoredTensor], tensor: Tensor) -> list[Any]:
    """Returns arrays of one dtype, with their rows before their inputs."""
    arrays = [part.read() for part in stored]
    if len({array.dtype for array in arrays}) > 1:
        arrays = [array.astype(np.float32) for array in arrays]
    if parts.inputs_first and tensor.input_axes:
        arrays = [array.swapaxes(-1, -2) for array in arrays]
    return arrays


def _join(arrays: list[Any], axis: int) -> Any:
    numpy = arrays[0].__array_namespace__()  # JAX's arrays stay on their devices.
    return numpy.concatenate(arrays, axis=axis) if len(arrays) > 1 else arrays[0]


def _num_experts(tensor: Tensor) -> int:
    return tensor.shape[0] if tensor.has_experts else 1


def _parts_of(
    way: str | tuple[str, ...] | Rearranged, tensor: Tensor, prefix: str, param: str | None
) -> Parts:
    if not isinstance(way, Rearranged):
        way = Rearranged((way,) if isinstance(way, str) else way)
    is_by_expert = tensor.has_experts and "{expert}" in way.names[0]
    names = [
        prefix + name.replace("{expert}", str(expert)).replace("{param}", str(param))
        for expert in range(tensor.shape[0] if is_by_expert else 1)
        for name in way.names
    ]
    shape = [tensor.sizes[axis] for axis in tensor.output_axes]
    num_outputs = math.prod(shape)
    order = None
    if way.rows:
        held = way.rows(np.arange(num_outputs).reshape(shape))
        num_rows = [rows.size for rows in held]
        order = np.argsort(np.concatenate(held, axis=None))[-num_outputs:]  # NOT_OURS sorts first.
    else:
        num_rows = _rows_in_order(num_outputs, len(way.names), tensor)
    return Parts(names, num_rows, order, way.inputs_first, tensor.has_experts and not is_by_expert)


def _rows_in_order(num_outputs: int, num_parts: int, tensor: Tensor) -> list[int]:
    """The parts are equal, unless each is one kind of heads."""
    ratios = [1] * num_parts
    axis = tensor.output_axes[0]
    if tensor.heads and len(HEAD_AXES.get(axis, ())) == num_parts:
        ratios = tensor.heads.along(axis)
    return [num_outputs * ratio // sum(ratios) for ratio in ratios]


def _without_ones(shape: Iterable[int]) -> list[int]:
    """An axis of one entry, such as a depthwise convolution has, says nothing about the layout."""
    return [size for size in shape if size != 1]
