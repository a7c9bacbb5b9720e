"""The layout of one layer's KV pages: [pages, kv_heads, K or V, page_size, head_size].

A 16-bit float may be stored as uint16, which some XLA versions update in place and bf16 not.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def pages_shape(pages: int, kv_heads: int, page_size: int, head_size: int) -> tuple[int, ...]:
    return (pages, kv_heads, 2, page_size, head_size)


@jax.named_scope("kv_write")
def write_pages(pages: Array, keys: Array, values: Array, page_ids: Array, offsets: Array) -> Array:
    """Stores [tokens, kv_heads, head_size] keys and values. Ids past the last page are dropped.

    Tokens that share a slot must have the same key and value, since their stores may interleave.
    """
    entries = lax.bitcast_convert_type(jnp.stack([keys, values], axis=2), pages.dtype)
    # Unless told that the indices are unique, a deterministic XLA sorts them, in dozens of kernels.
    page_ids = jnp.where(page_ids < len(pages), page_ids, len(pages) + jnp.arange(len(page_ids)))
    # Indexing every leading axis keeps XLA from transposing the pool around the scatter.
    page, head, half, offset = (
        page_ids[:, None, None],
        jnp.arange(pages.shape[1])[:, None],
        jnp.arange(2),
        offsets[:, None, None],
    )
    return pages.at[page, head, half, offset].set(entries, mode="drop", unique_indices=True)


def read_pages(pages: Array, page_ids: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """For [rows, count] ids: keys and values, each [rows, kv_heads, tokens, head_size]."""
    _, kv_heads, _, _, head_size = pages.shape
    page, head = page_ids[:, None, :], jnp.arange(kv_heads)[:, None]

    def read(half: int) -> Array:
        found = pages.at[page, head, half].get(mode="clip")
        return lax.bitcast_convert_type(found, dtype).reshape(
            len(page_ids), kv_heads, -1, head_size
        )

    return read(0), read(1)
