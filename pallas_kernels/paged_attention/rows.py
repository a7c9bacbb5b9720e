"""A tile's rows, read and written where they lie in the step's arrays.

Queries and outputs are [tokens * heads, head_size]. A tile's rows are not evenly spaced there, and
its last ones may be another sequence's, so the threads copy them and not TMA.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import indexed
from pallas_kernels.gpu.layouts import Ref, by_lines
from pallas_kernels.paged_attention.plan import PlanShape

# A partial row is its float32 output, and then the log of its softmax sum, repeated to fill a
# 32-byte sector.
LOG_SUM_COLUMNS = 8
DROPPED = -1


@dataclass
class TileRows:
    """One KV head's rows of a tile. A consumer moves the 64 of them from its `first_row` on."""

    shape: PlanShape
    head: Array
    query_row: Array
    num_rows: Array

    def place(self, row: Array) -> Array:
        """Where a row of the tile is among the queries, and among the outputs."""
        group = self.shape.group
        token = lax.div(self.query_row + row, group)
        return self.query_row + row + (token * (self.shape.kv_heads - 1) + self.head) * group

    def partial_place(self, partial: Array, row: Array) -> Array:
        return (partial * self.shape.kv_heads + self.head) * self.shape.tile_rows + row

    def load(self, queries: Ref, first_row: Array | int, staging: Ref) -> None:
        """Rows past the tile's end repeat its last."""
        layout, row, column = _by_lines(staging)
        row = jnp.minimum(first_row + row, self.num_rows - 1)
        staging[...] = indexed.gather(queries, self.place(row), column, layout)

    def store(self, output: Ref, first_row: Array | int, staging: Ref) -> None:
        layout, row, column = _by_lines(staging)
        row += first_row
        places = jnp.where(row < self.num_rows, self.place(row), DROPPED)
        indexed.scatter(output, places, column, plgpu.load(staging, layout=layout), layout)

    def store_partial(
        self, partials: Ref, partial: Array, first_row: Array | int, left: int, values: Array
    ) -> None:
        """Stores values in the accumulators' layout, from column `left` on."""
        row = first_row + indexed.indices(values.shape, 0)
        places = jnp.where(row < self.num_rows, self.partial_place(partial, row), DROPPED)
        column = left + indexed.indices(values.shape, 1)
        indexed.scatter(partials, places, column, values, plgpu.Layout.WGMMA)


def _by_lines(staging: Ref) -> tuple[Any, Array, Array]:
    """The layout for copying, and its row and column indices."""
    layout = by_lines(staging)
    row = indexed.indices(staging.shape, 0, layout)
    column = indexed.indices(staging.shape, 1, layout)
    return layout, row, column
