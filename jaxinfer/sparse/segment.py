"""Gathers a segment's queries and its sequence's keys into the arrays that patterns read."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxinfer.sparse import patterns
from jaxinfer.utils.rounding import cdiv, round_up
from pallas_kernels import Span, page_size_of, read_pages


class Segment(NamedTuple):
    """The queries and keys of one device's heads in one layer.

    XLA drops the gather of `keys` unless a pattern reads them. Vertical-slash and A-shape do not.
    """

    queries: Float[Array, "heads segment head_size"]
    keys: Float[Array, "kv_heads keys head_size"]
    span: Span


def read_segment(
    queries: Float[Array, "segment heads head_size"],
    pages: Array,
    page_table: Int[Array, " max_pages"],
    span: Span,
    window: int | None,
) -> Segment:
    """Reads the keys from their pages. Padding, and keys that no query sees, become zero."""
    page_size = page_size_of(pages)
    capacity = max(len(page_table) * page_size, patterns.XATTENTION_BLOCK)
    # The number of keys is rounded so that the patterns can cut them into equal chunks.
    next_power_of_two = 1 << (capacity - 1).bit_length()
    num_keys = round_up(capacity, min(patterns.GPU_CHUNK, next_power_of_two))
    page_ids = page_table.at[jnp.arange(cdiv(num_keys, page_size))].get(mode="clip")
    keys, _ = read_pages(pages, page_ids[None], queries.dtype)
    keys = keys[0, :, :num_keys]
    position = jnp.arange(num_keys)[:, None]
    is_visible = (position < span.end) & (position > span.start - (window or num_keys))
    is_real_query = jnp.arange(len(queries))[:, None] < span.end - span.start
    queries = jnp.where(is_real_query, queries.swapaxes(0, 1), 0)
    return Segment(queries, jnp.where(is_visible, keys, 0), span)
