"""Turns a checkpoint's codes into each device's shard of a packed weight.

The layout is worked out on indices first. `rows` and `columns` are [experts, shards, size] arrays
that hold the input or output of the stored matrix for each place of a shard, or PADDING. One
compiled gather then packs each shard.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinfer.checkpoint.quantized.matrices import Codes, Matrix
from jaxinfer.model.linear import PackedWeight, Part
from jaxinfer.model.sharding import (
    INTERMEDIATE_AXES,
    PADDING,
    is_sharded,
    sharding,
    spread,
    tensor_parallel,
    tensor_parallel_size,
)
from jaxinfer.model.weights import Tensor
from jaxinfer.utils.rounding import cdiv
from pallas_kernels import (
    BITS,
    MAX_GROUP_SIZE,
    SIZE_MULTIPLE,
    Coding,
    PackedMatrices,
    middle_code,
    pack_codes,
)


@dataclass(frozen=True)
class QuantizedSource:
    """A linear weight of which at least one module is quantized."""

    dtype: str  # The activations' dtype.
    inputs: Tensor  # The weight's input axes.
    outputs: Tensor  # Its output axes.
    # Each expert has a list of modules whose outputs are fused. Other weights count as one expert.
    experts: Sequence[Sequence[Matrix]]
    output_order: np.ndarray | None = None  # Each output's column among the joined modules.
    unit_order: Callable[[], np.ndarray] | None = None  # See act_order.py.
    expert_parallel: bool = False  # Each device has only some of the experts.

    def __post_init__(self) -> None:
        for first, *others in zip(*self.experts, strict=True):
            if odd := [other.name for other in others if other.scheme != first.scheme]:
                raise ValueError(
                    f"{odd[0]} is not quantized as {first.name} is; a layer's experts must be alike"
                )

    def place(self, mesh: Mesh) -> PackedWeight:
        """Packs the shards of this host's devices, and joins them into arrays over the mesh."""
        num_shards = tensor_parallel_size(mesh.shape)
        devices = mesh.local_devices
        ranks = [list(mesh.devices.flat).index(device) for device in devices]
        with jax.default_device(devices[0]):
            shards = self.shards(num_shards, ranks)

        def join(*arrays: jax.Array) -> jax.Array:
            shape = (num_shards * len(arrays[0]), *arrays[0].shape[1:])
            placed = list(map(jax.device_put, arrays, devices))
            return jax.make_array_from_single_device_arrays(shape, sharding(mesh, "shards"), placed)

        # Waiting bounds how many unpacked matrices are alive at once.
        weight = jax.block_until_ready(jax.tree.map(join, *shards))
        return dataclasses.replace(weight, mesh=mesh if num_shards > 1 else None)

    def shards(self, num_shards: int, ranks: list[int]) -> list[PackedWeight]:
        """Returns the shard of each of these tensor-parallel ranks."""
        # Each module has an array of [experts, inputs].
        group_ids = [
            np.stack([matrix.group_ids() for matrix in matrices])
            for matrices in zip(*self.experts, strict=True)
        ]
        rows = self._indices_by_shard(self.inputs, num_shards)
        columns = self._indices_by_shard(self.outputs, num_shards)
        output_shape = columns.shape[2:]
        rows = rows.reshape(*rows.shape[:2], -1)
        columns = columns.reshape(*columns.shape[:2], -1)
        if self.output_order is not None:
            columns = np.where(columns == PADDING, PADDING, self.output_order[columns])

        module_starts = np.cumsum([0] + [matrix.num_outputs for matrix in self.experts[0]])
        parts = []
        for modules in self._fusable_runs(group_ids):
            start = module_starts[modules.start]
            end = module_starts[modules.stop]
            # The first device has no padding, and the others have each module where it does.
            is_in_part = (start <= columns[0, 0]) & (columns[0, 0] < end)
            if np.ptp(np.flatnonzero(is_in_part)) >= is_in_part.sum():
                names = " and ".join(matrix.name for matrix in self.experts[0])
                raise ValueError(f"{names} are interleaved, and so must be quantized alike")
            part_columns = columns[..., is_in_part]
            part_columns = np.where(part_columns == PADDING, PADDING, part_columns - start)
            parts.append(
                self._pack_part(modules, group_ids[modules.start], rows, part_columns, ranks)
            )
        return [
            PackedWeight(shard_parts, self.inputs.axes, self.outputs.axes, output_shape)
            for shard_parts in zip(*parts, strict=True)
        ]

    def _indices_by_shard(self, tensor: Tensor, num_shards: int) -> np.ndarray:
        """Returns the flat index of each entry that a shard holds, as [experts, shards, ...]."""
        # `spread` pads with zeros, so counting from 1 and subtracting it leaves PADDING there.
        index = np.arange(1, math.prod(tensor.shape) + 1).reshape(tensor.shape)
        index = np.broadcast_to(index, (len(self.experts), *index.shape))
        if self.unit_order and tensor.axes[-1] in INTERMEDIATE_AXES:
            index = np.stack([index[0][..., order] for order in self.unit_order()])
        axes = ("experts", *tensor.axes)
        index = spread(index, axes, tensor.heads, tensor_parallel(num_shards)) - 1
        sharded_axes = [position for position, axis in enumerate(axes) if is_sharded(axis)]
        if not sharded_axes:
            return np.stack([index] * num_shards, axis=1)
        return np.stack(np.split(index, num_shards, sharded_axes[0]), axis=1)

    def _fusable_runs(self, group_ids: list[np.ndarray]) -> list[slice]:
        """Splits the modules into runs that are quantized alike, and so can share one matmul."""
        schemes = [matrix.scheme for matrix in self.experts[0]]
        starts = [0] + [
            module
            for module in range(1, len(schemes))
            if schemes[module] != schemes[module - 1]
            or not np.array_equal(group_ids[module], group_ids[module - 1])
        ]
        ends = [*starts[1:], len(schemes)]
        return [slice(start, end) for start, end in zip(starts, ends, strict=True)]

    def _pack_part(
        self,
        modules: slice,
        group_ids: np.ndarray,
        rows: np.ndarray,
        columns: np.ndarray,
        ranks: list[int],
    ) -> list[Part]:
        """Reads a run of modules, and packs it for each rank with its experts stacked."""
        scheme = self.experts[0][modules.start].scheme
        coding = scheme.coding if scheme else None
        num_outputs = columns.shape[2]
        input_order = None
        block_groups = np.zeros_like(rows)
        if scheme:
            rows, input_order = _sort_by_group(rows, group_ids, is_sharded(*self.inputs.axes))
            rows = _pad_to_multiple(rows, SIZE_MULTIPLE)
            columns = _pad_to_multiple(columns, SIZE_MULTIPLE)
            block_groups = _group_of_blocks(_look_up(group_ids, rows))
        stacks: list[list[Part]] = [[] for _ in ranks]
        experts_by_rank = [self._experts_of(rank, num_shards=rows.shape[1]) for rank in ranks]

        @functools.lru_cache(maxsize=1)
        def read(expert: int) -> list[Codes]:
            return [matrix.read() for matrix in self.experts[expert][modules]]

        for experts in zip(*experts_by_rank, strict=True):
            for stack, rank, expert in zip(stacks, ranks, experts, strict=True):
                codes = read(expert)
                at = (expert, rank)
                packed = _pack(codes, rows[at], columns[at], block_groups[at], coding, self.dtype)
                order = None if input_order is None else input_order[at][None].astype(np.int32)
                stack.append(Part(packed, order, num_outputs))
        return [jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *stack) for stack in stacks]

    def _experts_of(self, rank: int, num_shards: int) -> list[int]:
        """The last expert fills the places that are left over, to which nothing is routed."""
        total = len(self.experts)
        if not self.expert_parallel:
            return list(range(total))
        each = cdiv(total, num_shards)
        return [min(expert, total - 1) for expert in range(rank * each, (rank + 1) * each)]


def _sort_by_group(
    rows: np.ndarray, group_ids: np.ndarray, inputs_are_sharded: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Brings together each group's rows, which act-order scatters.

    Returns the new rows, and the place of each among the activations, which the matmul gathers by.
    The latter is None if the rows were already in order.
    """
    num_experts, num_shards, _ = rows.shape
    # This holds the matrix's input at each place of the activations.
    inputs = rows.reshape(num_experts, -1) if inputs_are_sharded else rows[:, 0]
    real_places = np.flatnonzero(inputs[0] != PADDING)
    groups = _look_up(group_ids, inputs)[:, real_places]
    if (np.diff(groups) >= 0).all():
        return rows, None
    order = real_places[np.argsort(groups, kind="stable")]
    if inputs_are_sharded:
        order = _pad_to_multiple(order, num_shards * MAX_GROUP_SIZE)
        order = order.reshape(num_experts, num_shards, -1)
    else:
        order = np.stack([order] * num_shards, axis=1)
    return _look_up(inputs, order), np.maximum(order, 0)


def _group_of_blocks(row_groups: np.ndarray) -> np.ndarray:
    """Cuts the rows into the longest equal blocks that each lie in one group, and returns those.

    The kernel has one scale for each block of rows, and a shard may begin inside a group.
    """
    block_size = math.gcd(MAX_GROUP_SIZE, row_groups.shape[2])
    while True:
        blocks = row_groups.reshape(*row_groups.shape[:2], -1, block_size)
        group = blocks.max(axis=-1)
        if ((blocks == group[..., None]) | (blocks == PADDING)).all():
            return np.maximum(group, 0)
        block_size //= 2


def _look_up(tables: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Returns `tables[e][index[e]]` for each expert e. Padding stays padding."""
    found = np.take_along_axis(tables, index.reshape(len(index), -1), axis=1)
    return np.where(index == PADDING, PADDING, found.reshape(index.shape))


def _pad_to_multiple(index: np.ndarray, multiple: int) -> np.ndarray:
    """Pads the last axis with PADDING."""
    widths = [(0, 0)] * (index.ndim - 1) + [(0, -index.shape[-1] % multiple)]
    return np.pad(index, widths, constant_values=PADDING)


@functools.partial(jax.jit, static_argnames=("coding", "dtype"))
def _pack(
    modules: list[Codes],
    rows: jax.Array,
    columns: jax.Array,
    block_groups: jax.Array,
    coding: Coding | None,
    dtype: str,
) -> PackedMatrices | jax.Array:
    """Packs one shard of one expert, as a stack of one. Padded rows and columns get weight 0."""
    fused = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1)[:, columns], *modules)
    is_real_row = (rows != PADDING)[:, None]
    is_real_column = columns != PADDING
    if coding is None:
        return jnp.where(is_real_row & is_real_column, fused.values[rows], 0).astype(dtype)[None]
    zero_points = None
    zero_code = jnp.uint8(middle_code(coding))
    if fused.zero_points is not None:
        zero_points = fused.zero_points[block_groups].astype(dtype)[None]
        block_size = len(rows) // len(block_groups)
        zero_code = jnp.repeat(fused.zero_points[block_groups], block_size, axis=0)
    words = pack_codes(jnp.where(is_real_row, fused.values[rows], zero_code), BITS[coding])
    scales = jnp.where(is_real_column, fused.scales[block_groups], 0)
    # A float8's scale is so small that float16 would lose its digits.
    scales = scales.astype("float32" if coding == "float8" else dtype)
    return PackedMatrices(words[None], scales[None], zero_points, coding)
