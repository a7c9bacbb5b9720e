"""Runs each head's pattern within its budget, and builds the segment's sparse index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxinfer.sparse import patterns
from jaxinfer.sparse.head import Head, Selection
from jaxinfer.sparse.segment import Segment
from pallas_kernels import (
    BLOCK,
    AttentionOptions,
    LineMasses,
    SparseIndex,
    make_index,
)


class Kind(IntEnum):
    """The patterns that take a `Budget`."""

    VERTICAL_SLASH = 0
    A_SHAPE = 1
    BLOCK_SPARSE = 2


class Budget(NamedTuple):
    """A head's pattern and its two sizes, as in MInference's per-head files.

    The sizes count columns and diagonals for vertical-slash, sinks and local keys for A-shape, and
    blocks for block-sparse, which has no second size.
    """

    kind: Kind
    first: int
    second: int = 0


class Selector(Protocol):
    """A pattern that also takes its head's `Budget` as an array, and its line masses if it asks."""

    @property
    def needs_line_masses(self) -> bool: ...

    def __call__(
        self, head: Head, budget: Int[Array, "3"], masses: LineMasses | None
    ) -> Selection: ...


@dataclass(frozen=True)
class ByBudget:
    """A selector that gives each head the pattern that its budget names.

    A head's kind is data, so this runs every kind that any head has, and keeps one result.
    """

    kinds: frozenset[Kind]
    max_vertical: int  # The most columns that any head selects.

    @classmethod
    def for_any_of(cls, budgets: Sequence[Budget]) -> "ByBudget":
        """Returns a selector that can serve a head with any of these budgets."""
        columns = [budget.first for budget in budgets if budget.kind == Kind.VERTICAL_SLASH]
        return cls(frozenset(budget.kind for budget in budgets), max(columns, default=0))

    @property
    def needs_line_masses(self) -> bool:
        return Kind.VERTICAL_SLASH in self.kinds

    def __call__(self, head: Head, budget: Array, masses: LineMasses | None) -> Selection:
        kind, first, second = budget
        blocks = jnp.bool(False)
        columns = None
        for candidate in sorted(self.kinds):
            if candidate == Kind.VERTICAL_SLASH:
                assert masses is not None
                selection = patterns.vertical_slash(head, masses, first, second, self.max_vertical)
            elif candidate == Kind.A_SHAPE:
                selection = patterns.a_shape(head, first, second)
            else:
                selection = patterns.block_sparse(head, first)
            blocks |= selection.blocks & (kind == candidate)
            if selection.columns is not None:
                columns = jnp.where(kind == candidate, selection.columns, -1)
        return Selection(blocks, columns)


@dataclass(frozen=True, eq=False)  # A user's function need not be hashable.
class ForEveryHead:
    """A selector that runs one pattern on every head, and ignores the budgets."""

    pattern: Callable[[Head], Selection]
    needs_line_masses = False

    def __call__(self, head: Head, budget: Array, masses: LineMasses | None) -> Selection:
        return self.pattern(head)


class LayerHeads(NamedTuple):
    """Each query head's layer, number and `Budget`, as arrays that are sharded with the heads."""

    layers: Int[Array, " heads"]
    numbers: Int[Array, " heads"]
    budgets: Int[Array, "heads 3"]
    context_lengths: Int[Array, " heads"] | None = None  # By default, the segment is the last.


def select(
    selector: Selector,
    segment: Segment,
    heads: LayerHeads,
    options: AttentionOptions,
    masses: LineMasses | None = None,
) -> SparseIndex:
    """Runs the selector on every head, and returns the index that sparse attention takes."""

    def select_for_head(
        keys: Array, queries: Array, info: LayerHeads, head_masses: LineMasses | None
    ) -> tuple[Array, ...]:
        end = segment.span.end if info.context_lengths is None else info.context_lengths
        head = Head(queries, keys, *segment.span, info.layers, info.numbers, options, end)
        selection = selector(head, info.budgets, head_masses)
        return _check_and_broadcast(selection, len(queries) // BLOCK, len(keys) // BLOCK)

    # Query heads are grouped by their KV head. A group shares its keys, so each matmul of the
    # pattern stays one matmul for the whole group.
    num_heads = len(segment.queries)
    num_kv_heads = len(segment.keys)
    grouped = jax.tree.map(
        lambda array: array.reshape(num_kv_heads, -1, *array.shape[1:]),
        (segment.queries, heads, masses),
    )
    select_for_group = jax.vmap(select_for_head, in_axes=(None, 0, 0, 0))
    parts = jax.vmap(select_for_group)(segment.keys, *grouped)
    blocks, columns, column_mask = (part.reshape(num_heads, *part.shape[2:]) for part in parts)
    return make_index(blocks, columns, column_mask, segment.span, options.window)


def _check_and_broadcast(
    selection: Selection, num_query_blocks: int, num_key_blocks: int
) -> tuple[Array, ...]:
    """Checks what a pattern returned, and gives its three fields as arrays."""
    if not isinstance(selection, Selection):
        raise ValueError(f"it should return a Selection, not {type(selection).__name__}")

    def as_mask(name: str, value: Array | bool, min_rows: int, num_columns: int) -> Array:
        mask = jnp.asarray(value)
        shape = (num_query_blocks, num_columns)
        sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
        broadcasts = mask.ndim <= 2 and all(size in (1, full) for size, full in sizes)
        if mask.dtype != bool or not broadcasts:
            raise ValueError(
                f"`{name}` should be booleans of shape {shape}, not {mask.dtype} of {mask.shape}"
            )
        return jnp.broadcast_to(mask, jnp.broadcast_shapes(mask.shape, (min_rows, num_columns)))

    columns = jnp.zeros(0, int) if selection.columns is None else jnp.asarray(selection.columns)
    if columns.ndim != 1 or not jnp.issubdtype(columns.dtype, jnp.integer):
        raise ValueError(
            f"`columns` should be a row of integers, not {columns.dtype} of {columns.shape}"
        )
    column_mask = True if selection.column_mask is None else selection.column_mask
    return (
        as_mask("blocks", selection.blocks, num_query_blocks, num_key_blocks),
        columns.astype(jnp.int32),
        as_mask("column_mask", column_mask, 1, len(columns)),
    )
