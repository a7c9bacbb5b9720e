"""Attention over the paged KV cache. This is where a step writes its keys and values."""

import dataclasses

import jax
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.model.cache import PAGE_AXES
from jaxinfer.model.mixers.attention import Heads
from jaxinfer.model.sharding import partition
from pallas_kernels import (
    AttentionOptions,
    Backend,
    decode_attention,
    prefill_attention,
    write_pages,
)


@struct.dataclass
class PagedContext:
    """A step's sequences and their pages, for the layers that share one window."""

    page_table: Int[Array, "sequences max_pages"]
    lengths: Int[Array, " sequences"]  # Of cached tokens, this step's included.
    # It is None in a decode step, where every sequence has the same few tokens.
    query_starts: Int[Array, " sequences+1"] | None
    decoding: Bool[Array, " sequences"]
    # Where each token's key and value go. Padding has a page past the last.
    write_page_ids: Int[Array, " tokens"]
    write_offsets: Int[Array, " tokens"]
    mesh: Mesh = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    batch_invariant: bool = struct.field(pytree_node=False)

    def attend(
        self,
        cache: Array,
        queries: Heads,
        keys: Heads | None,
        values: Heads | None,
        options: AttentionOptions,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Heads, Array]:
        options = dataclasses.replace(options, batch_invariant=self.batch_invariant)
        heads = partition("tokens", "heads")
        pages = partition(*PAGE_AXES)
        return jax.shard_map(
            lambda context, *arrays: context._attend_on_device(*arrays, options),
            mesh=self.mesh,
            in_specs=(partition(), pages, heads, heads, heads, partition("heads")),
            out_specs=(heads, pages),
            check_vma=False,
        )(self, cache, queries, keys, values, sinks)

    def write(self, pages: Array, keys: Heads, values: Heads | None) -> Array:
        """Stores the step's keys and values in one device's pages."""
        return write_pages(pages, keys, values, self.write_page_ids, self.write_offsets)

    def _attend_on_device(
        self,
        pages: Array,
        queries: Heads,
        keys: Heads | None,
        values: Heads | None,
        sinks: Array | None,
        options: AttentionOptions,
    ) -> tuple[Heads, Array]:
        if keys is not None:
            pages = self.write(pages, keys, values)
        cached = (pages, self.page_table, self.lengths)
        if self.query_starts is None:
            by_sequence = queries.reshape(len(self.lengths), -1, *queries.shape[1:])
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
        return output.reshape(*queries.shape[:2], -1), pages
