"""One device's linear layers of many experts, dense or packed, as operands of a grouped matmul."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfer.model.linear import PackedWeight, Part
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Linear
from pallas_kernels import SIZE_MULTIPLE, RowTiles, grouped_matmul

Rows = Float[Array, "rows size"]


class StackedLinear(NamedTuple):
    parts: tuple[Part, ...]
    bias: Float[Array, "experts outputs"] | None

    @classmethod
    def of(cls, linear: Linear) -> "StackedLinear":
        weight = linear.weight
        bias = None if linear.bias is None else linear.bias.reshape(len(linear.bias), -1)
        if isinstance(weight, PackedWeight):
            return cls(weight.parts, bias)
        outputs = math.prod(weight.shape[2:])
        return cls((Part(weight.reshape(*weight.shape[:2], outputs), None, outputs),), bias)

    @property
    def num_experts(self) -> int:
        return self.parts[0].matrices.shape[0]

    def multiply(self, spec: ModelSpec, x: Rows, tiles: RowTiles, dtype: str) -> Rows:
        """Applies each tile's expert."""
        if self._is_one_matrix(SIZE_MULTIPLE):
            return _multiply(spec, self.parts[0], x, tiles, bias=self.bias, result_dtype=dtype)
        pieces = [_multiply(spec, part, x, tiles)[:, : part.outputs] for part in self.parts]
        return self.add_bias(jnp.concatenate(pieces, axis=1), tiles).astype(dtype)

    def multiply_and_gate(
        self, spec: ModelSpec, x: Rows, tiles: RowTiles, dtype: str, expert: GatedMLP
    ) -> Rows:
        """Also joins the two halves of the outputs, inside the kernel if it can pair them up."""
        if self._is_one_matrix(2 * SIZE_MULTIPLE) and expert.gate_fits_kernel:
            part = self.parts[0]
            return _multiply(
                spec, part, x, tiles, bias=self.bias, gate=expert.gate, result_dtype=dtype
            )
        halves = jnp.split(self.multiply(spec, x, tiles, "float32"), 2, axis=1)
        return expert.gate(*halves).astype(dtype)

    def add_bias(self, y: Rows, tiles: RowTiles) -> Rows:
        return y if self.bias is None else y + _by_row(self.bias, tiles, len(y))

    def _is_one_matrix(self, multiple: int) -> bool:
        """Whether one matrix has all outputs, in a number that needed no padding."""
        return len(self.parts) == 1 and self.parts[0].outputs % multiple == 0


def _multiply(spec: ModelSpec, part: Part, x: Rows, tiles: RowTiles, **options: Any) -> Rows:
    if part.order is not None:  # With act-order, each expert has its own order of inputs.
        x = jnp.take_along_axis(x, _by_row(part.order, tiles, len(x)), axis=1, mode="clip")
    return grouped_matmul(x, part.matrices, tiles, spec.matmul_backend, **options)


def _by_row(by_expert: Array, tiles: RowTiles, num_rows: int) -> Array:
    return jnp.repeat(by_expert[tiles.matrix], num_rows // len(tiles.matrix), axis=0)
