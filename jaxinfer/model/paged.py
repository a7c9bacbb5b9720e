"""The decoder's attention over a paged cache."""

import dataclasses

import jax
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from jaxinfer.model.decoder import Heads
from jaxinfer.model.sharding import partition
from pallas_kernels import (
    AttentionOptions,
    Backend,
    decode_attention,
    prefill_attention,
    write_pages,
)

PAGE_AXES = ("pages", "kv_heads")


@struct.dataclass
class PagedContext:
    """Without `query_starts`, every sequence has the same few tokens: a decode step."""

    page_table: Int[Array, "sequences max_pages"]
    lengths: Int[Array, " sequences"]
    query_starts: Int[Array, " sequences+1"] | None
    decoding: Bool[Array, " sequences"]
    write_to: Int[Array, " tokens"]  # a page; past the last for padding
    offsets: Int[Array, " tokens"]
    mesh: Mesh = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    invariant: bool = struct.field(pytree_node=False)

    def attend(
        self, cache: Array, queries: Heads, keys: Heads, values: Heads, options: AttentionOptions
    ) -> tuple[Heads, Array]:
        options = dataclasses.replace(options, invariant=self.invariant)
        heads, pages = partition("tokens", "heads"), partition(*PAGE_AXES)
        return jax.shard_map(
            lambda context, *arrays: context._attend_on_device(*arrays, options),
            mesh=self.mesh,
            in_specs=(partition(), pages, heads, heads, heads),
            out_specs=(heads, pages),
            check_vma=False,
        )(self, cache, queries, keys, values)

    def _attend_on_device(
        self, pages: Array, queries: Heads, keys: Heads, values: Heads, options: AttentionOptions
    ) -> tuple[Heads, Array]:
        pages = write_pages(pages, keys, values, self.write_to, self.offsets)
        cached = (pages, self.page_table, self.lengths)
        if self.query_starts is None:
            by_sequence = queries.reshape(len(self.lengths), -1, *queries.shape[1:])
            output = decode_attention(by_sequence, *cached, options, self.backend)
        else:
            output = prefill_attention(
                queries, *cached, self.query_starts, options, self.backend, self.decoding
            )
        return output.reshape(queries.shape), pages
