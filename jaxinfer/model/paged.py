"""Attention over the paged KV cache. This is where a step writes its keys and values."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.model import fp8_cache, quest
from jaxinfer.model.cache import PAGE_AXES, PagedCache
from jaxinfer.model.mixers.attention import Heads
from jaxinfer.model.sharding import partition
from pallas_kernels import (
    AttentionOptions,
    Backend,
    decode_attention,
    page_size_of,
    prefill_attention,
    selected_pages_attention,
    write_pages,
)


@struct.dataclass
class PagedContext:
    """A step's sequences and their pages, for the layers that share one pool."""

    page_table: Int[Array, "sequences max_pages"]
    lengths: Int[Array, " sequences"]  # Of cached tokens, this step's included.
    # It is None in a decode step, where every sequence has the same few tokens.
    query_starts: Int[Array, " sequences+1"] | None
    decoding: Bool[Array, " sequences"]
    # Where each token's key and value go. Padding has a page past the last.
    write_page_ids: Int[Array, " tokens"]
    write_offsets: Int[Array, " tokens"]
    # Where each token's query goes in `recent_queries`. Most have a place past the last.
    query_places: Int[Array, " tokens"] | None
    context_lengths: Int[Array, " sequences"]  # See `SamplingParams.context_length`.
    past_context: Bool[Array, " sequences"]  # Whether the row is one token that follows those.
    mesh: Mesh = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    batch_invariant: bool = struct.field(pytree_node=False)
    reorders_sums: bool = struct.field(pytree_node=False)

    def attend(
        self,
        cache: PagedCache,
        queries: Heads,
        keys: Heads | None,
        values: Heads | None,
        options: AttentionOptions,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Heads, PagedCache]:
        options = replace(
            options, batch_invariant=self.batch_invariant, reorders_sums=self.reorders_sums
        )
        heads = partition("tokens", "heads")
        pages = partition(*PAGE_AXES)
        return jax.shard_map(
            lambda context, *arrays: context._attend_on_device(*arrays, options),
            mesh=self.mesh,
            in_specs=(partition(), pages, heads, heads, heads, partition("heads")),
            out_specs=(heads, pages),
            check_vma=False,
        )(self, cache, queries, keys, values, sinks)

    def write(
        self, cache: PagedCache, queries: Heads, keys: Heads, values: Heads | None
    ) -> PagedCache:
        """Stores what one device keeps of the step's tokens."""
        keys, values = fp8_cache.scale_entries(cache.fp8, keys, values)
        pages = write_pages(cache.pages, keys, values, self.write_page_ids, self.write_offsets)
        cache = replace(cache, pages=pages)
        if cache.recent_queries is not None:
            places = cache.recent_queries.at[self.query_places]
            recent = places.set(queries, mode="drop", unique_indices=True)
            cache = replace(cache, recent_queries=recent)
        if cache.key_bounds is not None:
            cache = quest.bound_keys(cache, self._filled_pages(pages))
        return cache

    def _attend_on_device(
        self,
        cache: PagedCache,
        queries: Heads,
        keys: Heads | None,
        values: Heads | None,
        sinks: Array | None,
        options: AttentionOptions,
    ) -> tuple[Heads, PagedCache]:
        if keys is not None:
            cache = self.write(cache, queries, keys, values)
        queries = fp8_cache.scale_queries(cache.fp8, queries, keys, values)
        if cache.decode_budget:
            output = self._attend_with_sparse_decode(cache, queries, options)
        else:
            output = self._attend_every_page(cache, queries, self.lengths, sinks, options)
        return fp8_cache.scale_output(cache.fp8, output), cache

    def _attend_every_page(
        self,
        cache: PagedCache,
        queries: Heads,
        lengths: Array,
        sinks: Array | None,
        options: AttentionOptions,
    ) -> Heads:
        cached = (cache.pages, self.page_table, lengths)
        if self.query_starts is None:
            by_sequence = queries.reshape(len(lengths), -1, *queries.shape[1:])
            output = decode_attention(by_sequence, *cached, options, self.backend, sinks=sinks)
        else:
            output = prefill_attention(
                queries,
                *cached,
                self.query_starts,
                options,
                self.backend,
                self.decoding,
                sinks=sinks,
            )
        return output.reshape(*queries.shape[:2], -1)

    def _attend_with_sparse_decode(
        self, cache: PagedCache, queries: Heads, options: AttentionOptions
    ) -> Heads:
        def attend_selected(row_queries: Array, lengths: Array) -> Array:
            selected = quest.select_pages(
                cache, row_queries, self.page_table, lengths, self.mesh.shape
            )
            return selected_pages_attention(
                row_queries, cache.pages, *selected, options, self.backend
            )

        if self.query_starts is None:
            return attend_selected(queries, self.lengths)
        # Each kind of attention gets the other kind's rows with next to no keys.
        is_sparse = self.past_context
        dense_lengths = jnp.where(is_sparse, 1, self.lengths)
        output = self._attend_every_page(cache, queries, dense_lengths, None, options)
        firsts = self.query_starts[:-1]
        sparse_lengths = jnp.where(is_sparse, self.lengths, 0)
        sparse = attend_selected(queries.at[firsts].get(mode="clip"), sparse_lengths)
        places = jnp.where(is_sparse, firsts, len(queries) + jnp.arange(len(firsts)))
        return output.at[places].set(sparse, mode="drop", unique_indices=True)

    def _filled_pages(self, pages: Array) -> Int[Array, " count"]:
        """The pages whose last slot this step writes, and padding."""
        page_size = page_size_of(pages)
        num_tokens = len(self.write_offsets)
        fills = (self.write_offsets == page_size - 1) & (self.write_page_ids < len(pages))
        most = min(num_tokens, len(self.lengths) + num_tokens // page_size)
        tokens = jnp.searchsorted(jnp.cumsum(fills), jnp.arange(1, most + 1), method="compare_all")
        return self.write_page_ids.at[tokens].get(mode="fill", fill_value=len(pages))
