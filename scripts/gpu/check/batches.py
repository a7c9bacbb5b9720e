"""Random input for the attention operations, made on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import AttentionOptions, Backend, pages_shape


class Heads(NamedTuple):
    """By default, Llama-3.1-8B's."""

    group: int = 4
    kv_heads: int = 8
    size: int = 128
    page_size: int = 64
    window: int | None = None
    soft_cap: float | None = None
    dtype: str = "bfloat16"

    @property
    def options(self) -> AttentionOptions:
        return AttentionOptions(self.size**-0.5, self.window, self.soft_cap)


class Batch(NamedTuple):
    queries: jax.Array
    pages: jax.Array
    page_table: jax.Array
    lengths: jax.Array
    query_starts: jax.Array


def kernel_backend(toy: bool) -> Backend:
    return "interpret" if toy else "mosaic"


def random_batch(heads: Heads, lengths: Sequence[int], sizes: Sequence[int]) -> Batch:
    """Pages are shuffled, and every slot that no query can see holds NaN."""
    rng = np.random.default_rng(0)
    counts = -(-np.array(lengths) // heads.page_size)
    order = np.split(rng.permutation(counts.sum()), np.cumsum(counts)[:-1])
    table = np.array([np.pad(own, (0, counts.max() - len(own))) for own in order], np.int32)
    seen = np.zeros((counts.sum(), heads.page_size), bool)
    for own, length, size in zip(table, lengths, sizes, strict=True):
        keys = np.arange(max(0, length - size - (heads.window or length) + 1), length)
        seen[own[keys // heads.page_size], keys % heads.page_size] = True

    @jax.jit
    def fill(seen: jax.Array) -> tuple[jax.Array, jax.Array]:
        shape = pages_shape(len(seen), heads.kv_heads, heads.page_size, heads.size)
        pages = jax.random.normal(jax.random.key(0), shape).astype(heads.dtype)
        shape = sum(sizes), heads.group * heads.kv_heads, heads.size
        queries = (2 * jax.random.normal(jax.random.key(1), shape)).astype(heads.dtype)
        return queries, jnp.where(seen[:, None, None, :, None], pages, jnp.nan)

    integers = table, np.int32(lengths), np.cumsum([0, *sizes], dtype=np.int32)
    return Batch(*fill(seen), *jax.device_put(integers))
