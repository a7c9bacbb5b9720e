"""The line masses in plain XLA: two passes over the live keys, a chunk of pages at a time."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.gpu.architecture import for_cpu
from pallas_kernels.online_softmax import attention_scores
from pallas_kernels.options import MASKED, AttentionOptions, is_visible
from pallas_kernels.paged_attention.pages import read_pages
from pallas_kernels.sparse_attention.index import BLOCK, Span
from pallas_kernels.utils import cdiv, zeros_after

CPU_CHUNK_KEYS = 2048
GPU_CHUNK_KEYS = 16384


def sum_lines(
    last_queries: Array, pages: Array, page_table: Array, span: Span, options: AttentionOptions
) -> tuple[Array, Array]:
    """Sum the attention of [heads, rows, head_size] queries by column and by diagonal."""
    num_heads, num_rows, head_size = last_queries.shape
    _, num_kv_heads, _, page_size, _ = pages.shape
    max_chunk_keys = CPU_CHUNK_KEYS if for_cpu() else GPU_CHUNK_KEYS
    chunk_pages = min(max(max_chunk_keys // page_size, 1), len(page_table))
    chunk_keys = chunk_pages * page_size
    num_chunks = cdiv(span.end, chunk_keys)

    # The rows run backwards from the last query, which is the order that `_skew` needs.
    positions = span.end - 1 - jnp.arange(num_rows)[:, None]
    is_real = positions >= span.start
    grouped = last_queries[:, ::-1].reshape(num_kv_heads, -1, head_size)

    def masked_scores(chunk: Array) -> Array:
        page_ids = page_table.at[chunk * chunk_pages + jnp.arange(chunk_pages)].get(mode="clip")
        keys, _ = read_pages(pages, page_ids[None], last_queries.dtype)
        scores = attention_scores(grouped, keys[0], options).reshape(num_heads, num_rows, -1)
        distance = positions - chunk * chunk_keys - jnp.arange(chunk_keys)
        return jnp.where(is_real & is_visible(distance, options.window), scores, MASKED)

    def update_lse(chunk: Array, lse: Array) -> Array:
        return jnp.logaddexp(lse, jax.nn.logsumexp(masked_scores(chunk), axis=2))

    lse = lax.fori_loop(0, num_chunks, update_lse, jnp.full((num_heads, num_rows), MASKED))

    def add_to_lines(chunk: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, diagonals = sums
        probs = jnp.where(is_real, jnp.exp(masked_scores(chunk) - lse[..., None]), 0)
        return (
            _add_at(columns, probs.sum(axis=1), chunk * chunk_keys),
            _add_at(diagonals, _skew(probs).sum(axis=1), chunk * chunk_keys),
        )

    # The last chunk may pass the table's end, and its diagonals reach further still.
    width = len(page_table) * page_size + chunk_keys + BLOCK
    empty = zeros_after(lse, jax.ShapeDtypeStruct((num_heads, width), jnp.float32))
    return lax.fori_loop(0, num_chunks, add_to_lines, (empty, empty))


def _skew(probs: Array) -> Array:
    """Shift row r to the right by r, by padding the rows and rereading them as one shorter."""
    num_heads, num_rows, _ = probs.shape
    padded = jnp.pad(probs, ((0, 0), (0, 0), (0, num_rows))).reshape(num_heads, -1)
    return padded[:, :-num_rows].reshape(num_heads, num_rows, -1)


def _add_at(sums: Array, addend: Array, first_key: Array) -> Array:
    addend += lax.dynamic_slice_in_dim(sums, first_key, addend.shape[1], axis=1)
    return lax.dynamic_update_slice_in_dim(sums, addend, first_key, axis=1)
