"""The layout of one layer's KV cache: [pages, kv_heads, K or V, page_size, head_size].

A latent cache (MLA) holds only keys, since its values are their first columns.

A 16-bit float may be stored as uint16, because some XLA versions update uint16 in place but copy
bf16.

An FP8 cache has the dtype `FP8_PAIRS` and one plane, like a latent cache. Each 16-bit word holds a
column of the key in its low byte, and the same column of the value in its high byte. The kernels
can then load it in the tiles that they use for 16-bit floats.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

KEYS = 0
VALUES = 1
FP8 = jnp.float8_e4m3fn
FP8_PAIRS = "int16"


def pages_shape(
    num_pages: int, num_kv_heads: int, page_size: int, head_size: int, has_values: bool = True
) -> tuple[int, ...]:
    return (num_pages, num_kv_heads, 2 if has_values else 1, page_size, head_size)


def page_size_of(pages: Array) -> int:
    return pages.shape[3]


def is_latent(pages: Array) -> bool:
    return pages.shape[2] == 1 and not is_fp8(pages)


def is_fp8(pages: Array) -> bool:
    return pages.dtype == FP8_PAIRS


def pack_fp8(keys: Array, values: Array) -> Array:
    """Round keys and values to FP8, and pair them in words."""
    largest = float(jnp.finfo(FP8).max)

    def codes(array: Array) -> Array:
        # The format has no infinity, so a cast would turn a large number into NaN.
        rounded = jnp.clip(array.astype(jnp.float32), -largest, largest).astype(FP8)
        return lax.bitcast_convert_type(rounded, jnp.uint8).astype(jnp.uint16)

    return lax.bitcast_convert_type(codes(keys) | codes(values) << 8, FP8_PAIRS)


def as_floats(stored: Array, k_or_v: int, dtype: DTypeLike) -> Array:
    """Return the keys or the values in what was gathered from the pages."""
    if not is_fp8(stored):
        return lax.bitcast_convert_type(stored, dtype)
    # A CPU converts float16 in hardware. With the exponents' lowest bits aligned, only the bias
    # differs. As in the kernels, FP8's NaN is then read as 480.
    high = lax.bitcast_convert_type(stored, jnp.uint16) << 8 * (VALUES - k_or_v)
    unbiased = lax.bitcast_convert_type((high & 0x8000) | (high >> 1) & 0x3F80, jnp.float16)
    return (unbiased.astype(jnp.float32) * 2**8).astype(dtype)


def plane_of(k_or_v: int, num_planes: int) -> int:
    """In a latent or an FP8 cache, the values lie in the plane of the keys."""
    return min(k_or_v, num_planes - 1)


@jax.named_scope("kv_write")
def write_pages(
    pages: Array, keys: Array, values: Array | None, page_ids: Array, offsets: Array
) -> Array:
    """Store [tokens, kv_heads, head_size] keys and values. Ids past the last page are dropped.

    A latent cache takes None for the values. Tokens that share a slot must have the same key and
    value, since their stores may interleave.
    """
    if is_latent(pages) != (values is None):
        raise ValueError("a latent cache takes no values, and any other cache needs them")
    planes = [keys] if values is None else [keys, values]
    if is_fp8(pages):
        planes = [pack_fp8(*planes)]
    entries = lax.bitcast_convert_type(jnp.stack(planes, axis=2), pages.dtype)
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
    _, num_kv_heads, num_planes, _, head_size = pages.shape
    page = page_ids[:, None, :]
    head = jnp.arange(num_kv_heads)[:, None]

    def read(k_or_v: int) -> Array:
        gathered = pages.at[page, head, plane_of(k_or_v, num_planes)].get(mode="clip")
        floats = as_floats(gathered, k_or_v, dtype)
        return floats.reshape(len(page_ids), num_kv_heads, -1, head_size)

    keys = read(KEYS)
    return keys, keys[..., :value_size] if is_latent(pages) else read(VALUES)


def compact_pages(pages: Array, page_table: Array, chosen: Array, new_page_ids: Array) -> Array:
    """Copy each KV head's [kv_heads, tokens] choice of a sequence's tokens into new pages.

    Ids past the last page are dropped, and must be distinct.
    """
    _, num_kv_heads, num_planes, page_size, _ = pages.shape
    by_page = chosen.reshape(num_kv_heads, -1, 1, page_size).swapaxes(0, 1)
    column, offset = jnp.divmod(by_page, page_size)
    head = jnp.arange(num_kv_heads)[:, None, None]
    plane = jnp.arange(num_planes)[:, None]
    kept = pages.at[page_table[column], head, plane, offset].get(mode="clip")
    # The new pages may be among the old ones, so the read must end before the write begins.
    kept = lax.optimization_barrier(kept)
    return pages.at[new_page_ids].set(kept, mode="drop", unique_indices=True)
