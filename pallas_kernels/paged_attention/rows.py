"""Reading and writing a tile's rows in place in the step's arrays.

Queries and outputs are [tokens * heads, head_size]. A tile's rows are not evenly spaced there, and
its last ones may be another sequence's, so the threads copy them themselves instead of using TMA.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import indexed
from pallas_kernels.gpu.layouts import Ref, gmem_copy_layout
from pallas_kernels.paged_attention.plan import PlanShape

# A partial row is its float32 output, and then the log of its softmax sum, repeated to fill a
# 32-byte sector.
LSE_COLUMNS = 8
LOAD_COLUMNS = 256  # of the queries, which pass through registers
DROPPED = -1  # the row index at which `indexed.scatter` stores nothing


@dataclass
class TileRows:
    """One KV head's rows of a tile. A consumer moves the 64 of them from its `first_row` on."""

    shape: PlanShape
    head: Array
    query_row: Array
    num_rows: Array
    first_column: Array | int = 0  # of the output that the consumer computes

    def row_index(self, row: Array) -> Array:
        """Return the index of a tile's row in the step's queries, which is also its output's."""
        group_size = self.shape.group_size
        token = lax.div(self.query_row + row, group_size)
        # The rows of the other KV heads lie between this head's, in groups.
        num_other_heads = self.shape.num_kv_heads - 1
        return self.query_row + row + (token * num_other_heads + self.head) * group_size

    def query_head(self, row: Array) -> Array:
        group_size = self.shape.group_size
        return self.head * group_size + lax.rem(self.query_row + row, group_size)

    def nth_partial(self, first_partial: Array, index: Array | int) -> Array:
        return first_partial + index * (self.num_rows if self.shape.segments else 1)

    def partial_row_index(self, partial: Array, row: Array) -> Array:
        if self.shape.segments:
            return partial * self.shape.num_kv_heads + self.head * self.num_rows + row
        return (partial * self.shape.num_kv_heads + self.head) * self.shape.tile_rows + row

    def load(self, queries: Ref, first_row: Array | int, staging: Ref) -> None:
        """Copy the queries into `staging`. Rows past the tile's end repeat its last row."""
        head_size = staging.shape[1]
        for first_column in range(0, head_size, LOAD_COLUMNS):
            piece = staging.at[:, first_column : min(first_column + LOAD_COLUMNS, head_size)]
            layout, row, column = _copy_layout_and_indices(piece)
            row = jnp.minimum(first_row + row, self.num_rows - 1)
            piece[...] = indexed.gather(queries, self.row_index(row), first_column + column, layout)

    def store(self, output: Ref, first_row: Array | int, staging: Ref) -> None:
        layout, row, column = _copy_layout_and_indices(staging)
        row += first_row
        column += self.first_column
        row_indices = jnp.where(row < self.num_rows, self.row_index(row), DROPPED)
        indexed.scatter(output, row_indices, column, plgpu.load(staging, layout=layout), layout)

    def store_partial(
        self,
        partials: Ref,
        partial: Array,
        first_row: Array | int,
        first_column: Array | int,
        values: Array,
    ) -> None:
        """Store values that are in the accumulators' layout, from column `first_column` on."""
        row = first_row + indexed.indices(values.shape, 0)
        row_indices = jnp.where(row < self.num_rows, self.partial_row_index(partial, row), DROPPED)
        column = first_column + indexed.indices(values.shape, 1)
        indexed.scatter(partials, row_indices, column, values, plgpu.Layout.WGMMA)

    def store_running(self, running: Ref, first_row: Array | int, pieces: list[Array]) -> None:
        """Set a consumer's output aside. Each thread reads back only what it wrote."""
        for i, piece in enumerate(pieces):
            row, column = self._piece_indices(i, piece)
            row = jnp.where(first_row + row < self.num_rows, row, DROPPED)
            indexed.scatter(running, row, column, piece, plgpu.Layout.WGMMA)

    def load_running(
        self, running: Ref, first_row: Array | int, first_column: int, like: list[Array]
    ) -> list[Array]:
        """Undo `store_running`. Rows past the tile's end get any values, and are never stored."""
        pieces = []
        for i, piece in enumerate(like):
            row, column = self._piece_indices(i, piece)
            row = jnp.minimum(row, self.num_rows - 1 - first_row)
            pieces.append(indexed.gather(running, row, first_column + column, plgpu.Layout.WGMMA))
        return pieces

    def _piece_indices(self, index: int, piece: Array) -> tuple[Array, Array]:
        first_column = self.first_column + index * piece.shape[1]
        return indexed.indices(piece.shape, 0), first_column + indexed.indices(piece.shape, 1)


def _copy_layout_and_indices(staging: Ref) -> tuple[Any, Array, Array]:
    """The layout for copying, and its row and column indices."""
    layout = gmem_copy_layout(staging)
    row = indexed.indices(staging.shape, 0, layout)
    column = indexed.indices(staging.shape, 1, layout)
    return layout, row, column
