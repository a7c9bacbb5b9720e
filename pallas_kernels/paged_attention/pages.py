"""The layout of one layer's KV cache: [pages, kv_heads, K or V, page_size, head_size].

A latent cache (MLA) holds only keys, since its values are their first columns.

A 16-bit float may be stored as uint16, because some XLA versions update uint16 in place but copy
bf16.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def pages_shape(
    num_pages: int, num_kv_heads: int, page_size: int, head_size: int, has_values: bool = True
) -> tuple[int, ...]:
    return (num_pages, num_kv_heads, 2 if has_values else 1, page_size, head_size)


def page_size_of(pages: Array) -> int:
    return pages.shape[3]


def is_latent(pages: Array) -> bool:
    return pages.shape[2] == 1


@jax.named_scope("kv_write")
def write_pages(
    pages: Array, keys: Array, values: Array | None, page_ids: Array, offsets: Array
) -> Array:
    """Store [tokens, kv_heads, head_size] keys and values. Ids past the last page are dropped.

    A latent cache takes None for the values. Tokens that share a slot must have the same key and
    value, since their stores may interleave.
    """
    entries = jnp.stack([keys] if values is None else [keys, values], axis=2)
    if entries.shape[2] != pages.shape[2]:
        raise ValueError("a latent cache takes no values, and any other cache needs them")
    entries = lax.bitcast_convert_type(entries, pages.dtype)
    # Unless told that the indices are unique, a deterministic XLA sorts them, in dozens of kernels.
    page_ids = jnp.where(page_ids < len(pages), page_ids, len(pages) + jnp.arange(len(page_ids)))
    # Indexing every leading axis keeps XLA from transposing the pool around the scatter.
    page = page_ids[:, None, None]
    head = jnp.arange(pages.shape[1])[:, None]
    k_or_v = jnp.arange(pages.shape[2])
    offset = offsets[:, None, None]
    return pages.at[page, head, k_or_v, offset].set(entries, mode="drop", unique_indices=True)


def read_pages(
    pages: Array, page_ids: Array, dtype: DTypeLike, value_size: int | None = None
) -> tuple[Array, Array]:
    """Gather [rows, count] pages as keys and values, each [rows, kv_heads, tokens, head_size].

    The values of a latent cache are the first `value_size` columns of its keys.
    """
    _, num_kv_heads, _, _, head_size = pages.shape
    page = page_ids[:, None, :]
    head = jnp.arange(num_kv_heads)[:, None]

    def read(k_or_v: int) -> Array:
        gathered = pages.at[page, head, k_or_v].get(mode="clip")
        gathered = lax.bitcast_convert_type(gathered, dtype)
        return gathered.reshape(len(page_ids), num_kv_heads, -1, head_size)

    keys = read(0)
    return keys, keys[..., :value_size] if is_latent(pages) else read(1)
