"""A layer of experts without its router, put together from the kernels as the engine does it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import (
    Backend,
    Groups,
    Matrices,
    RowTiles,
    choose_tile_rows,
    grouped_matmul,
    sort_into_tiles,
)
from scripts.gpu.check.matrices import Layer, random_matrices


class Experts(NamedTuple):
    """The shape of a layer of bf16 experts. The defaults are Qwen3-30B-A3B's."""

    count: int = 128
    top_k: int = 8
    hidden_size: int = 2048
    intermediate_size: int = 768

    @property
    def gate_up(self) -> Layer:
        return Layer(None, self.hidden_size, 2 * self.intermediate_size)

    @property
    def down(self) -> Layer:
        return Layer(None, self.intermediate_size, self.hidden_size)

    def random_weights(self) -> tuple[Matrices, Matrices]:
        return random_matrices(self.gate_up, self.count), random_matrices(self.down, self.count)


TOY_EXPERTS = Experts(count=4, top_k=2, hidden_size=64, intermediate_size=64)


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


def group_by_expert(choices: Array, stacks: Sequence[Matrices], backend: Backend) -> Groups:
    num_experts = stacks[0].shape[0]
    tile_rows = choose_tile_rows(stacks, len(choices), choices.size // num_experts, backend)
    return sort_into_tiles(choices, num_experts, tile_rows)


def sorted_rows(
    x: Array, choices: Array, *stacks: Matrices, backend: Backend
) -> tuple[Array, RowTiles]:
    """Return the activations and the tiles that a grouped matmul takes."""
    groups = group_by_expert(choices, stacks, backend)
    return groups.gather(x), groups.tiles


def both_matmuls(
    rows: Array, tiles: RowTiles, gate_up: Matrices, down: Matrices, *, backend: Backend
) -> Array:
    gated = grouped_matmul(rows, gate_up, tiles, backend, gate=swiglu, result_dtype=rows.dtype)
    return grouped_matmul(gated, down, tiles, backend, result_dtype=rows.dtype)


def whole_layer(
    x: Array, choices: Array, gate_up: Matrices, down: Matrices, *, backend: Backend
) -> Array:
    """Sort the tokens, run both matmuls, and average each token's results."""
    groups = group_by_expert(choices, [gate_up, down], backend)
    outputs = both_matmuls(groups.gather(x), groups.tiles, gate_up, down, backend=backend)
    return groups.combine(outputs, jnp.full(choices.shape, 1 / choices.shape[1]))
