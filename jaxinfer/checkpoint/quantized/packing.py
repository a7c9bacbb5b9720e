"""From a checkpoint's codes to each device's shard of a packed weight."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinfer.checkpoint.quantized.matrices import Codes, Matrix
from jaxinfer.checkpoint.sources import Source
from jaxinfer.model.linear import PackedWeight, Part
from jaxinfer.model.sharding import (
    PADDING,
    is_sharded,
    sharding,
    spread,
    tensor_parallel,
    tensor_parallel_size,
)
from jaxinfer.model.weights import Tensor
from pallas_kernels import (
    BITS,
    INPUT_MULTIPLE,
    OUTPUT_MULTIPLE,
    Backend,
    Coding,
    PackedMatrices,
    middle_code,
    pack_codes,
)


class _Inputs(NamedTuple):
    """For each expert and device, the matrix's input that each packed row holds, or PADDING."""

    rows: np.ndarray
    order: np.ndarray | None  # where that input is among the activations


@dataclass(frozen=True)
class QuantizedSource:
    """A linear weight of which at least one module is quantized."""

    dtype: str  # Of the activations.
    inputs: Tensor
    outputs: Tensor
    experts: Sequence[Sequence[Matrix]]  # for each, the modules whose outputs are joined
    unit_order: Callable[[], np.ndarray] | None = None  # [experts, intermediate]

    def __post_init__(self) -> None:
        for first, *others in zip(*self.experts, strict=True):
            if odd := [other.name for other in others if other.scheme != first.scheme]:
                raise ValueError(
                    f"{odd[0]} is not quantized as {first.name} is; a layer's experts must be alike"
                )

    def place(self, mesh: Mesh, backend: Backend) -> PackedWeight:
        num_shards = tensor_parallel_size(mesh.shape)
        devices = mesh.local_devices
        numbers = [list(mesh.devices.flat).index(device) for device in devices]
        with jax.default_device(devices[0]):
            shards = self.shards(num_shards, numbers, backend)

        def join(*arrays: jax.Array) -> jax.Array:
            shape = (num_shards * len(arrays[0]), *arrays[0].shape[1:])
            placed = list(map(jax.device_put, arrays, devices))
            return jax.make_array_from_single_device_arrays(shape, sharding(mesh, "shards"), placed)

        # Waiting bounds how many unpacked matrices are alive at once.
        weight = jax.block_until_ready(jax.tree.map(join, *shards))
        return dataclasses.replace(weight, mesh=mesh if num_shards > 1 else None)

    def shards(self, devices: int, numbers: list[int], backend: Backend) -> list[PackedWeight]:
        """What the devices with these numbers hold."""
        groups = [
            np.stack([matrix.groups() for matrix in module])
            for module in zip(*self.experts, strict=True)
        ]
        rows, columns = (self._spread(axes, devices) for axes in (self.inputs, self.outputs))
        shape = columns.shape[2:]
        rows, columns = (index.reshape(*index.shape[:2], -1) for index in (rows, columns))
        edges = np.cumsum([0] + [matrix.outputs for matrix in self.experts[0]])
        parts = []
        for modules in self._alike(groups):
            first, end = edges[modules.start], edges[modules.stop]
            # The first device has no padding, and the others have each module where it does.
            own = columns[..., (first <= columns[0, 0]) & (columns[0, 0] < end)]
            own = np.where(own == PADDING, PADDING, own - first)
            parts.append(self._part(modules, groups[modules.start], rows, own, numbers))
        axes = self.inputs.axes, self.outputs.axes
        return [
            PackedWeight(own, *axes, shape, self.dtype, backend) for own in zip(*parts, strict=True)
        ]

    def _spread(self, tensor: Tensor, devices: int) -> np.ndarray:
        """[experts, devices, ...]: the flat index of each entry that a device holds, or PADDING."""
        index = np.arange(1, math.prod(tensor.shape) + 1).reshape(tensor.shape)
        index = np.broadcast_to(index, (len(self.experts), *index.shape))
        if self.unit_order and tensor.axes[-1] == "intermediate":
            index = np.stack([index[0][..., order] for order in self.unit_order()])
        axes = ("experts", *tensor.axes)
        index = spread(index, axes, tensor.heads, tensor_parallel(devices)) - 1
        split = [position for position, axis in enumerate(axes) if is_sharded(axis)]
        return np.stack(np.split(index, devices, split[0]) if split else [index] * devices, axis=1)

    def _alike(self, groups: list[np.ndarray]) -> list[slice]:
        """Runs of modules that can be one matrix, and so one matmul."""
        schemes = [matrix.scheme for matrix in self.experts[0]]
        starts = [0] + [
            number
            for number in range(1, len(schemes))
            if schemes[number] != schemes[number - 1]
            or not np.array_equal(groups[number], groups[number - 1])
        ]
        return list(map(slice, starts, [*starts[1:], len(schemes)]))

    def _part(
        self,
        modules: slice,
        groups: np.ndarray,
        rows: np.ndarray,
        columns: np.ndarray,
        numbers: list[int],
    ) -> list[Part]:
        scheme, order = self.experts[0][modules.start].scheme, None
        outputs, blocks = columns.shape[2], np.zeros_like(rows)
        if scheme:
            rows, order = _sorted_by_group(rows, groups, is_sharded(*self.inputs.axes))
            rows, columns = _padded(rows, INPUT_MULTIPLE), _padded(columns, OUTPUT_MULTIPLE)
            blocks = _group_of_blocks(_look_up(groups, rows))
        stacks: list[list[Part]] = [[] for _ in numbers]
        for expert, matrices in enumerate(self.experts):
            codes = [matrix.read() for matrix in matrices[modules]]
            for stack, device in zip(stacks, numbers, strict=True):
                at = expert, device
                coding = scheme and scheme.coding
                packed = _pack(codes, rows[at], columns[at], blocks[at], coding, self.dtype)
                own_order = None if order is None else order[at][None].astype(np.int32)
                stack.append(Part(packed, own_order, outputs))
        return [jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *stack) for stack in stacks]


def sort_mlp_units(
    dense: dict[str, Source], quantized: dict[str, QuantizedSource]
) -> tuple[dict[str, Source], dict[str, QuantizedSource]]:
    """Renumbers a feed-forward block's units by their group in `down`, which changes no result.

    With act-order, activations would otherwise have to be exchanged between devices in each step.
    """
    dense, quantized = dict(dense), dict(quantized)
    for name, down in quantized.items():
        if name.endswith(".down.weight") and any(matrix.indexed for (matrix,) in down.experts):
            order = functools.partial(_order_of_inputs, down)
            gate_up = name.replace(".down.weight", ".gate_up")
            for other in (name, f"{gate_up}.weight", f"{gate_up}.bias"):
                if other in quantized:
                    quantized[other] = dataclasses.replace(quantized[other], unit_order=order)
                elif source := dense.get(other):
                    dense[other] = Source(source.axes, functools.partial(_reorder, source, order))
    return dense, quantized


def _order_of_inputs(down: QuantizedSource) -> np.ndarray:
    return np.argsort([matrix.groups() for (matrix,) in down.experts], kind="stable")


def _reorder(source: Source, order: Callable[[], np.ndarray]) -> np.ndarray:
    others = [n for n, axis in enumerate(source.axes) if axis not in ("experts", "intermediate")]
    index = order() if "experts" in source.axes else order()[0]
    position = source.axes.index("intermediate")
    return np.take_along_axis(source.read(), np.expand_dims(index, tuple(others)), position)


def _sorted_by_group(rows: np.ndarray, groups: np.ndarray, split: bool) -> _Inputs:
    """Act-order scatters a group's inputs. Sorted, they are dealt out in whole groups."""
    experts, devices, _ = rows.shape
    activations = rows.reshape(experts, -1) if split else rows[:, 0]
    found = _look_up(groups, activations)
    real = np.flatnonzero(activations[0] != PADDING)
    if (np.diff(found[:, real]) >= 0).all():
        return _Inputs(rows, None)
    order = real[np.argsort(found[:, real], kind="stable")]
    if split:
        order = _padded(order, devices * INPUT_MULTIPLE).reshape(experts, devices, -1)
    else:
        order = np.stack([order] * devices, axis=1)
    return _Inputs(_look_up(activations, order), np.maximum(order, 0))


def _group_of_blocks(groups: np.ndarray) -> np.ndarray:
    """Cuts rows into the longest blocks that each lie in one group, wherever a device's begin."""
    size = INPUT_MULTIPLE
    while True:
        blocks = groups.reshape(*groups.shape[:2], -1, size)
        group = blocks.max(axis=-1)
        if ((blocks == group[..., None]) | (blocks == PADDING)).all():
            return np.maximum(group, 0)
        size //= 2


def _look_up(tables: np.ndarray, index: np.ndarray) -> np.ndarray:
    """In each expert's own table."""
    found = np.take_along_axis(tables, index.reshape(len(index), -1), axis=1)
    return np.where(index == PADDING, PADDING, found.reshape(index.shape))


def _padded(index: np.ndarray, multiple: int) -> np.ndarray:
    widths = [(0, 0)] * (index.ndim - 1) + [(0, -index.shape[-1] % multiple)]
    return np.pad(index, widths, constant_values=PADDING)


@functools.partial(jax.jit, static_argnames=("coding", "dtype"))
def _pack(
    modules: list[Codes],
    rows: jax.Array,
    columns: jax.Array,
    blocks: jax.Array,
    coding: Coding | None,
    dtype: str,
) -> PackedMatrices | jax.Array:
    """A stack of one matrix, whose weights are 0 wherever a row or a column is padding."""
    whole = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1)[:, columns], *modules)
    real_rows, real_columns = (rows != PADDING)[:, None], columns != PADDING
    if coding is None:
        return jnp.where(real_rows & real_columns, whole.values[rows], 0).astype(dtype)[None]
    zeros, filler = None, jnp.uint8(middle_code(coding))
    if whole.zeros is not None:
        zeros = whole.zeros[blocks].astype(dtype)[None]
        filler = jnp.repeat(whole.zeros[blocks], len(rows) // len(blocks), axis=0)
    words = pack_codes(jnp.where(real_rows, whole.values[rows], filler), BITS[coding])
    # A float8's scale is so small that float16 would lose its digits.
    scales = jnp.where(real_columns, whole.scales[blocks], 0)
    scales = scales.astype("float32" if coding == "float8" else dtype)
    return PackedMatrices(words[None], scales[None], zeros, coding)
