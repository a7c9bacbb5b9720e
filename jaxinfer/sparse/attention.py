"""Sparse attention for one layer, in a step that holds one segment of a prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
from flax import struct
from jaxtyping import Array, Float, Int

from jaxinfer.model import fp8_cache
from jaxinfer.model.cache import PAGE_AXES, PagedCache
from jaxinfer.model.mixers.attention import Heads
from jaxinfer.model.paged import PagedContext
from jaxinfer.model.sharding import partition
from jaxinfer.sparse.mass import mass_kept
from jaxinfer.sparse.segment import read_segment
from jaxinfer.sparse.selector import LayerHeads, Selector, select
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
    """What sparse attention reports about a segment, beside its output."""

    pairs: Float[Array, " heads"]  # The number of (query, key) pairs that were attended.
    mass: Float[Array, " heads"] | None  # The share of dense attention's probability on them.
    index: SparseIndex | None = None  # type: ignore[assignment]


# A method has the signature of `Sparse.__call__`. It is static under `jit`, so it must be hashable.
Method = Callable[..., tuple[Heads, Measures]]


@dataclass(frozen=True)
class Sparse:
    """Selects each head's blocks and columns for a segment, and attends only those."""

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
        sinks: Array | None = None,
    ) -> tuple[Heads, Measures]:
        with jax.named_scope("sparse_selection"):
            segment = read_segment(queries, pages, page_table, span, options.window)
            line_masses = None
            if self.selector.needs_line_masses:
                line_masses = compute_line_masses(
                    queries, pages, page_table, span, options, backend
                )
            index = select(self.selector, segment, heads, options, line_masses)
        output = sparse_prefill_attention(
            queries, pages, page_table, span, index, options, backend, sinks=sinks
        )
        mass = mass_kept(segment, index, options) if self.measures_mass else None
        pairs = attended_pairs(index, span, options.window)
        return output, Measures(pairs, mass, index if self.keeps_index else None)


@struct.dataclass
class SparseContext:
    """The `AttentionContext` of a sparse step.

    It uses the layer's cache to carry more than pages: `(pages, LayerHeads)` goes in, and
    `(pages, Measures)` comes out. The decoder therefore needs to know nothing of sparsity.
    """

    paged: PagedContext  # Its batch holds one sequence.
    method: Method = struct.field(pytree_node=False)

    def attend(
        self,
        cache: tuple[PagedCache, LayerHeads],
        queries: Heads,
        keys: Heads,
        values: Heads,
        options: AttentionOptions,
        sinks: Array | None = None,
    ) -> tuple[Heads, tuple[PagedCache, Measures]]:
        heads_spec = partition("tokens", "heads")
        pages_spec = partition(*PAGE_AXES)
        per_head_spec = partition("heads")
        return jax.shard_map(
            lambda context, *arrays: context._attend_on_device(*arrays, options),
            mesh=self.paged.mesh,
            in_specs=(
                partition(),
                pages_spec,
                per_head_spec,
                heads_spec,
                heads_spec,
                heads_spec,
                per_head_spec,
            ),
            out_specs=(heads_spec, (pages_spec, per_head_spec)),
            check_vma=False,
        )(self, *cache, queries, keys, values, sinks)

    def _attend_on_device(
        self,
        cache: PagedCache,
        heads: LayerHeads,
        queries: Heads,
        keys: Heads,
        values: Heads,
        sinks: Array | None,
        options: AttentionOptions,
    ) -> tuple[Heads, tuple[PagedCache, Measures]]:
        paged = self.paged
        assert paged.query_starts is not None
        cache = paged.write(cache, queries, keys, values)
        queries = fp8_cache.scale_queries(cache.fp8, queries, keys, values)
        span = Span(paged.lengths[0] - paged.query_starts[1], paged.lengths[0])
        output, measures = self.method(
            heads, queries, cache.pages, paged.page_table[0], span, options, paged.backend, sinks
        )
        return fp8_cache.scale_output(cache.fp8, output), (cache, measures)
