"""One device's linear layers of many experts, dense or packed, as operands of a grouped matmul."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfer.model.linear import PackedWeight, Part
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Linear
from pallas_kernels import SIZE_MULTIPLE, Gate, Tiles, grouped_matmul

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

    def multiply(
        self, spec: ModelSpec, x: Rows, tiles: Tiles, result_dtype: str, gate: Gate | None = None
    ) -> Rows:
        """Applies each tile's expert. `gate` joins the two halves of the outputs."""

        def multiply_part(part: Part, dtype: str, bias: Array | None, gate: Gate | None) -> Rows:
            return grouped_matmul(
                _reorder_inputs(part, x, tiles),
                part.matrices,
                tiles,
                spec.matmul_backend,
                bias=bias,
                gate=gate,
                result_dtype=dtype,
            )

        first = self.parts[0]
        multiple = SIZE_MULTIPLE * (2 if gate else 1)
        if len(self.parts) == 1 and first.outputs % multiple == 0:
            return multiply_part(first, result_dtype, self.bias, gate)
        # The outputs are in several matrices, or are padded, so the kernel cannot pair them up.
        pieces = [
            multiply_part(part, "float32", None, None)[:, : part.outputs] for part in self.parts
        ]
        y = self.add_bias(jnp.concatenate(pieces, axis=1), tiles)
        return (gate(*jnp.split(y, 2, axis=1)) if gate else y).astype(result_dtype)

    def add_bias(self, y: Rows, tiles: Tiles) -> Rows:
        return y if self.bias is None else y + _by_row(self.bias, tiles, len(y))


def _reorder_inputs(part: Part, x: Rows, tiles: Tiles) -> Rows:
    """With act-order, each expert has its own order of inputs."""
    if part.order is None:
        return x
    return jnp.take_along_axis(x, _by_row(part.order, tiles, len(x)), axis=1, mode="clip")


def _by_row(by_expert: Array, tiles: Tiles, num_rows: int) -> Array:
    return jnp.repeat(by_expert[tiles.matrix], num_rows // len(tiles.matrix), axis=0)
