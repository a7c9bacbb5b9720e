"""Random input for the attention operations, made on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.utils.rounding import cdiv
from pallas_kernels import AttentionOptions, Backend, pack_fp8, pages_shape


class Heads(NamedTuple):
    """The shape and options of an attention layer. The defaults are Llama-3.1-8B's."""

    group: int = 4
    kv_heads: int = 8
    size: int = 128
    page_size: int = 64
    window: int | None = None
    soft_cap: float | None = None
    dtype: str = "bfloat16"
    batch_invariant: bool = False
    value_size: int | None = None  # of a latent cache
    has_sinks: bool = False
    is_fp8: bool = False

    @property
    def options(self) -> AttentionOptions:
        return AttentionOptions(
            self.size**-0.5, self.window, self.soft_cap, self.batch_invariant, self.value_size
        )

    @property
    def sinks(self) -> np.ndarray | None:
        sinks = np.linspace(9, -2, self.group * self.kv_heads, dtype=np.float32)
        return sinks if self.has_sinks else None


class Batch(NamedTuple):
    """The arguments of `prefill_attention`, in order."""

    queries: jax.Array
    pages: jax.Array
    page_table: jax.Array
    lengths: jax.Array
    query_starts: jax.Array


def kernel_backend(toy: bool) -> Backend:
    return "interpret" if toy else "mosaic"


def random_batch(heads: Heads, lengths: Sequence[int], query_lengths: Sequence[int]) -> Batch:
    """Returns a batch with shuffled pages, in which each slot that no query can see holds NaN."""
    rng = np.random.default_rng(0)
    page_counts = [cdiv(length, heads.page_size) for length in lengths]
    num_pages = sum(page_counts)
    pages_by_row = np.split(rng.permutation(num_pages), np.cumsum(page_counts)[:-1])
    table = np.zeros((len(lengths), max(page_counts)), np.int32)
    is_visible = np.zeros((num_pages, heads.page_size), bool)
    for row, (pages, length) in enumerate(zip(pages_by_row, lengths, strict=True)):
        table[row, : len(pages)] = pages
        first_query = length - query_lengths[row]
        first_key = max(0, first_query - heads.window + 1) if heads.window else 0
        keys = np.arange(first_key, length)
        is_visible[pages[keys // heads.page_size], keys % heads.page_size] = True

    @jax.jit
    def fill(is_visible: jax.Array) -> tuple[jax.Array, jax.Array]:
        has_values = heads.value_size is None
        shape = pages_shape(num_pages, heads.kv_heads, heads.page_size, heads.size, has_values)
        pages = jax.random.normal(jax.random.key(0), shape).astype(heads.dtype)
        shape = sum(query_lengths), heads.group * heads.kv_heads, heads.size
        queries = (2 * jax.random.normal(jax.random.key(1), shape)).astype(heads.dtype)
        pages = jnp.where(is_visible[:, None, None, :, None], pages, jnp.nan)
        return queries, pack_fp8(*jnp.split(pages, 2, axis=2)) if heads.is_fp8 else pages

    integers = table, np.int32(lengths), np.cumsum([0, *query_lengths], dtype=np.int32)
    return Batch(*fill(is_visible), *jax.device_put(integers))
