"""From the heads' patterns and budgets to a segment's index."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxinfer.sparse import patterns
from jaxinfer.sparse.head import Head, Selection
from pallas_kernels import (
    BLOCK,
    AttentionOptions,
    LineMasses,
    Span,
    SparseIndex,
    make_index,
    read_pages,
)


class Kind(IntEnum):
    VERTICAL_SLASH = 0
    A_SHAPE = 1
    BLOCK_SPARSE = 2


class Budget(NamedTuple):
    """(columns, diagonals), (first keys, nearest keys) or (blocks, unused), by the kind."""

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
    """Runs every kind of pattern that some head has, and keeps the head's own."""

    kinds: frozenset[Kind]
    max_vertical: int

    @classmethod
    def for_any_of(cls, budgets: Sequence[Budget]) -> "ByBudget":
        columns = [budget.first for budget in budgets if budget.kind == Kind.VERTICAL_SLASH]
        return cls(frozenset(budget.kind for budget in budgets), max(columns, default=0))

    @property
    def needs_line_masses(self) -> bool:
        return Kind.VERTICAL_SLASH in self.kinds

    def __call__(self, head: Head, budget: Array, masses: LineMasses | None) -> Selection:
        kind, first, second = budget
        blocks, columns = jnp.bool(False), None
        for present in sorted(self.kinds):
            if present == Kind.VERTICAL_SLASH:
                assert masses is not None
                found = patterns.vertical_slash(head, masses, first, second, self.max_vertical)
            elif present == Kind.A_SHAPE:
                found = patterns.a_shape(head, first, second)
            else:
                found = patterns.block_sparse(head, first)
            blocks |= found.blocks & (kind == present)
            if found.columns is not None:
                columns = jnp.where(kind == present, found.columns, -1)
        return Selection(blocks, columns)


@dataclass(frozen=True, eq=False)  # a user's function need not be hashable
class ForEveryHead:
    pattern: Callable[[Head], Selection]
    needs_line_masses = False

    def __call__(self, head: Head, budget: Array, masses: LineMasses | None) -> Selection:
        return self.pattern(head)


class LayerHeads(NamedTuple):
    layers: Int[Array, " heads"]
    numbers: Int[Array, " heads"]
    budgets: Int[Array, "heads 3"]


class Segment(NamedTuple):
    """One device's heads of one layer, zero where there is no token in sight.

    XLA drops the gather of `keys` unless a pattern reads them. Vertical-slash and A-shape do not.
    """

    queries: Float[Array, "heads segment size"]
    keys: Float[Array, "kv_heads keys size"]
    span: Span


def read_segment(
    queries: Float[Array, "segment heads size"],
    pages: Array,
    page_table: Int[Array, " max_pages"],
    span: Span,
    window: int | None,
) -> Segment:
    page_size = pages.shape[3]
    most = max(len(page_table) * page_size, patterns.XATTENTION_BLOCK)
    # A round count, which the patterns can cut into equal chunks.
    count = most + -most % min(patterns.GPU_CHUNK, 1 << (most - 1).bit_length())
    page_ids = page_table.at[jnp.arange(-(-count // page_size))].get(mode="clip")
    keys = read_pages(pages, page_ids[None], queries.dtype)[0][0, :, :count]
    position = jnp.arange(count)[:, None]
    in_sight = (position < span.end) & (position > span.start - (window or count))
    real = jnp.arange(len(queries))[:, None] < span.end - span.start
    return Segment(jnp.where(real, queries.swapaxes(0, 1), 0), jnp.where(in_sight, keys, 0), span)


def select(
    selector: Selector,
    segment: Segment,
    heads: LayerHeads,
    options: AttentionOptions,
    masses: LineMasses | None = None,
) -> SparseIndex:
    def one(
        keys: Array, queries: Array, own: LayerHeads, own_masses: LineMasses | None
    ) -> tuple[Array, ...]:
        head = Head(queries, keys, *segment.span, own.layers, own.numbers, options)
        selection = selector(head, own.budgets, own_masses)
        return _spelled_out(selection, len(queries) // BLOCK, len(keys) // BLOCK)

    # A group's heads share their keys, and so make one matmul of each of the pattern's.
    grouped = jax.tree.map(
        lambda array: array.reshape(len(segment.keys), -1, *array.shape[1:]),
        (segment.queries, heads, masses),
    )
    parts = jax.vmap(jax.vmap(one, in_axes=(None, 0, 0, 0)))(segment.keys, *grouped)
    blocks, columns, mask = (part.reshape(len(segment.queries), *part.shape[2:]) for part in parts)
    return make_index(blocks, columns, mask, segment.span, options.window)


def _spelled_out(selection: Selection, query_blocks: int, key_blocks: int) -> tuple[Array, ...]:
    if not isinstance(selection, Selection):
        raise ValueError(f"it should return a Selection, not {type(selection).__name__}")

    def mask(name: str, value: Array | bool, rows: int, width: int) -> Array:
        given, shape = jnp.asarray(value), (query_blocks, width)
        fits = all(a in (1, b) for a, b in zip(given.shape[::-1], shape[::-1], strict=False))
        if given.dtype != bool or given.ndim > 2 or not fits:
            raise ValueError(
                f"`{name}` should be booleans of shape {shape}, not {given.dtype} of {given.shape}"
            )
        return jnp.broadcast_to(given, jnp.broadcast_shapes(given.shape, (rows, width)))

    columns = jnp.zeros(0, int) if selection.columns is None else jnp.asarray(selection.columns)
    if columns.ndim != 1 or not jnp.issubdtype(columns.dtype, jnp.integer):
        raise ValueError(
            f"`columns` should be a row of integers, not {columns.dtype} of {columns.shape}"
        )
    used = True if selection.column_mask is None else selection.column_mask
    return (
        mask("blocks", selection.blocks, query_blocks, key_blocks),
        columns.astype(jnp.int32),
        mask("column_mask", used, 1, len(columns)),
    )
