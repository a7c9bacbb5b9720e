"""The decoder's attention in a step that holds one segment of a prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
from flax import struct
from jaxtyping import Array, Float, Int

from jaxinfer.model.cache import PAGE_AXES
from jaxinfer.model.mixers.attention import Heads
from jaxinfer.model.paged import PagedContext
from jaxinfer.model.sharding import partition
from jaxinfer.sparse.mass import mass_kept
from jaxinfer.sparse.selector import LayerHeads, Selector, read_segment, select
from pallas_kernels import (
    AttentionOptions,
    Backend,
    Span,
    SparseIndex,
    attended_pairs,
    compute_line_masses,
    sparse_prefill_attention,
)


class Measures(NamedTuple):
    pairs: Float[Array, " heads"]
    mass: Float[Array, " heads"] | None
    index: SparseIndex | None = None  # type: ignore[assignment]


# Hashable, and called as `Sparse` is.
Method = Callable[..., tuple[Heads, Measures]]


@dataclass(frozen=True)
class Sparse:
    selector: Selector
    measures_mass: bool = False
    keeps_index: bool = False

    def __call__(
        self,
        heads: LayerHeads,
        queries: Heads,
        pages: Array,
        page_table: Int[Array, " max_pages"],
        span: Span,
        options: AttentionOptions,
        backend: Backend,
    ) -> tuple[Heads, Measures]:
        with jax.named_scope("sparse_selection"):
            segment = read_segment(queries, pages, page_table, span, options.window)
            masses = None
            if self.selector.needs_line_masses:
                masses = compute_line_masses(queries, pages, page_table, span, options, backend)
            index = select(self.selector, segment, heads, options, masses)
        output = sparse_prefill_attention(queries, pages, page_table, span, index, options, backend)
        mass = mass_kept(segment, index, options) if self.measures_mass else None
        pairs = attended_pairs(index, span, options.window)
        return output, Measures(pairs, mass, index if self.keeps_index else None)


@struct.dataclass
class SparseContext:
    """Takes a layer's pages with its `LayerHeads`, and gives them back with its `Measures`."""

    paged: PagedContext  # of one sequence
    method: Method = struct.field(pytree_node=False)

    def attend(
        self,
        cache: tuple[Array, LayerHeads],
        queries: Heads,
        keys: Heads,
        values: Heads,
        options: AttentionOptions,
    ) -> tuple[Heads, tuple[Array, Measures]]:
        heads, pages, each = partition("tokens", "heads"), partition(*PAGE_AXES), partition("heads")
        return jax.shard_map(
            lambda context, *arrays: context._attend_on_device(*arrays, options),
            mesh=self.paged.mesh,
            in_specs=(partition(), pages, each, heads, heads, heads),
            out_specs=(heads, (pages, each)),
            check_vma=False,
        )(self, *cache, queries, keys, values)

    def _attend_on_device(
        self,
        pages: Array,
        heads: LayerHeads,
        queries: Heads,
        keys: Heads,
        values: Heads,
        options: AttentionOptions,
    ) -> tuple[Heads, tuple[Array, Measures]]:
        paged = self.paged
        assert paged.query_starts is not None
        pages = paged.write(pages, keys, values)
        span = Span(paged.lengths[0] - paged.query_starts[1], paged.lengths[0])
        output, measures = self.method(
            heads, queries, pages, paged.page_table[0], span, options, paged.backend
        )
        return output, (pages, measures)
