"""Causal grouped-query attention over paged keys and values.

Both operations read pages that already hold the new tokens (see `write_pages`):

    pages       [pages, kv_heads, 2, page_size, head_size]
    page_table  [sequences, max_pages]  every entry a valid page id, used or not
    lengths     [sequences]             keys per sequence, the new ones included; 0 for padding

`sinks`, float32[heads], gives each head a logit that joins the softmax's denominator, unscaled, and
has no value. With `options.value_size`, the pages are a latent cache that holds only keys, and the
output has that many columns. An FP8 cache is widened to the queries' dtype as it is read.

Slots that a sequence cannot see may hold anything, NaN included. Padding gives unspecified output.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.options import AttentionOptions, Backend, why_no_kernels_for
from pallas_kernels.paged_attention import xla
from pallas_kernels.paged_attention.pages import is_latent

KERNEL_HEAD_SIZES = (64, 96, 128, 256, 512)
KERNEL_LATENT_SIZES = (576, 512)  # of its keys and of its values


def prefill_attention(
    queries: Array,
    pages: Array,
    page_table: Array,
    lengths: Array,
    query_starts: Array,
    options: AttentionOptions,
    backend: Backend = "xla",
    decoding: Array | None = None,
    sinks: Array | None = None,
) -> Array:
    """Attend the [tokens, heads, head_size] queries of a ragged batch.

    Rows `query_starts[s]` to `query_starts[s + 1]` are the last tokens of sequence s. `decoding`
    marks sequences of one token that XLA may give a cheaper path; by default, all such sequences.
    """
    _check_value_size(pages, options)
    if backend == "xla":
        decoding = jnp.diff(query_starts) == 1 if decoding is None else decoding
        arrays = queries, pages, page_table, lengths, query_starts, decoding, sinks
        with jax.named_scope("attention_xla"):
            return xla.for_platform(xla.prefill, *arrays, options=options)
    require_kernel(queries, pages, options)
    from pallas_kernels.paged_attention import mosaic

    return mosaic.prefill(
        queries, pages, page_table, lengths, query_starts, sinks, options, backend
    )


def decode_attention(
    queries: Array,
    pages: Array,
    page_table: Array,
    lengths: Array,
    options: AttentionOptions,
    backend: Backend = "xla",
    splits: int | None = None,
    sinks: Array | None = None,
) -> Array:
    """Attend [sequences, tokens, heads, head_size] queries: each sequence's last few tokens.

    The kernel splits a long context among thread blocks, as FlashDecoding does. `splits` overrides
    the maximum number of splits.
    """
    _check_value_size(pages, options)
    if backend == "xla":
        arrays = queries, pages, page_table, lengths, sinks
        with jax.named_scope("attention_xla"):
            return xla.for_platform(xla.decode, *arrays, options=options)
    require_kernel(queries, pages, options)
    from pallas_kernels.paged_attention import mosaic

    return mosaic.decode(queries, pages, page_table, lengths, sinks, options, backend, splits)


def selected_pages_attention(
    queries: Array,
    pages: Array,
    page_ids: Array,
    lengths: Array,
    options: AttentionOptions,
    backend: Backend = "xla",
) -> Array:
    """Attend [sequences, heads, head_size] queries, each KV head to pages of its own choice.

    `page_ids` is [sequences, kv_heads, count]. A sequence's pages hold `lengths` keys for each KV
    head, the query's own last. No other page is read.
    """
    num_sequences, num_kv_heads, count = page_ids.shape
    # Each KV head is a sequence of its own, in a pool whose pages hold one head.
    num_rows = num_sequences * num_kv_heads
    page_table = page_ids * num_kv_heads + jnp.arange(num_kv_heads)[:, None]
    output = decode_attention(
        queries.reshape(num_rows, 1, -1, queries.shape[-1]),
        pages.reshape(-1, 1, *pages.shape[2:]),
        page_table.reshape(num_rows, count),
        lengths.repeat(num_kv_heads),
        options,
        backend,
    )
    return output.reshape(*queries.shape[:2], -1)


def why_no_kernel(
    dtype: DTypeLike, head_size: int, page_size: int, value_size: int | None = None
) -> str | None:
    """Return why the attention kernels cannot take this case, or None if they can."""
    if reason := why_no_kernels_for(dtype):
        return reason
    if value_size is not None and (head_size, value_size) != KERNEL_LATENT_SIZES:
        return (
            f"the kernels take latent caches of {KERNEL_LATENT_SIZES}, not {head_size, value_size}"
        )
    if value_size is None and head_size not in KERNEL_HEAD_SIZES:
        return f"the kernels take head sizes {KERNEL_HEAD_SIZES}, not {head_size}"
    if page_size not in (8, 16, 32) and page_size % 64:
        return f"the kernels take pages of 8, 16, 32 or a multiple of 64 tokens, not {page_size}"
    return None


def require_kernel(queries: Array, pages: Array, options: AttentionOptions) -> None:
    if reason := why_no_kernel(queries.dtype, pages.shape[4], pages.shape[3], options.value_size):
        raise ValueError(reason)


def _check_value_size(pages: Array, options: AttentionOptions) -> None:
    if is_latent(pages) != (options.value_size is not None):
        raise ValueError("a latent cache needs a value_size, and any other cache takes none")
