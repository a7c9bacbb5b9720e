"""Sparse attention in plain XLA. A tile is one head's block of queries.

Tiles with about as many keys run together, so that a heavy head does not hold up the light ones.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.buffers import zeros_after
from pallas_kernels.gpu.architecture import for_cpu
from pallas_kernels.gpu.tuning import current_tuning
from pallas_kernels.online_softmax import Softmax, attend_block, empty_softmax, normalized
from pallas_kernels.options import AttentionOptions, is_visible
from pallas_kernels.sparse_attention.index import (
    BLOCK,
    Span,
    SparseIndex,
    column_counts,
    gather_columns,
    listed_blocks,
)


class Tiling(NamedTuple):
    tiles: int
    blocks: int


CPU_TILING = Tiling(16, 4)


def gpu_tiling() -> Tiling:
    tuning = current_tuning()
    return Tiling(tuning.xla_sparse_tiles, tuning.xla_sparse_blocks)


def attend(
    queries: Array,
    pages: Array,
    page_table: Array,
    span: Span,
    index: SparseIndex,
    options: AttentionOptions,
) -> Array:
    tiling = CPU_TILING if for_cpu() else gpu_tiling()
    return _attend(queries, pages, page_table, span, index, options=options, tiling=tiling)


def _attend(
    queries: Array,
    pages: Array,
    page_table: Array,
    span: Span,
    index: SparseIndex,
    options: AttentionOptions,
    tiling: Tiling,
) -> Array:
    heads, query_blocks, _ = index.blocks.shape
    _, kv_heads, _, page_size, head_size = pages.shape
    together, run = min(tiling.tiles, heads * query_blocks), math.gcd(page_size, BLOCK)
    runs = pages.reshape(len(pages), kv_heads, 2, page_size // run, run, head_size)
    tiled = queries.reshape(query_blocks, BLOCK, heads, head_size).transpose(2, 0, 1, 3)
    blocks, block_counts = listed_blocks(index)
    columns = gather_columns(index, pages, page_table).reshape(heads, 2, -1, BLOCK, head_size)
    column_mask = index.column_mask.reshape(heads, query_blocks, -1, BLOCK)
    column_blocks = -(-column_counts(index) // BLOCK)
    order = jnp.argsort(block_counts.ravel(), descending=True)

    def attend_tiles(number: Array, outputs: Array) -> Array:
        chosen = lax.dynamic_slice_in_dim(order, number * together, together)
        head, tile = jnp.divmod(chosen, query_blocks)
        own_queries, first = tiled[head, tile], (span.start + tile * BLOCK)[:, None]
        heads, tiles = head[:, None], tile[:, None]

        def add(softmax: Softmax, halves: list[Array], visible: Array) -> Softmax:
            keys, values = (
                lax.bitcast_convert_type(half, queries.dtype).reshape(together, -1, head_size)
                for half in halves
            )
            written = visible.any(axis=1)
            return attend_block(
                softmax, own_queries, keys, values, visible, written, options, queries.dtype
            )

        def visit_blocks(step: Array, softmax: Softmax) -> Softmax:
            places = step * tiling.blocks + jnp.arange(tiling.blocks)
            found = blocks.at[heads, tiles, places].get(mode="clip")
            keys = (found[..., None] * BLOCK + jnp.arange(BLOCK)).reshape(together, -1)
            number, offset = jnp.divmod(keys[:, ::run], page_size)
            page = page_table.at[number].get(mode="clip")
            kv_head = heads // (len(tiled) // kv_heads)
            halves = [runs.at[page, kv_head, n, offset // run].get(mode="clip") for n in range(2)]
            listed = (places < block_counts[heads, tiles]).repeat(BLOCK, axis=1)
            keys = jnp.where(listed & (keys < span.end), keys, span.end + BLOCK)
            distance = (first + jnp.arange(BLOCK))[..., None] - keys[:, None]
            return add(softmax, halves, is_visible(distance, options.window))

        def visit_columns(step: Array, softmax: Softmax) -> Softmax:
            places = step * tiling.blocks + jnp.arange(tiling.blocks)
            halves = [columns.at[heads, n, places].get(mode="clip") for n in range(2)]
            visible = column_mask.at[heads, tiles, places].get(mode="fill", fill_value=False)
            return add(softmax, halves, visible.reshape(together, 1, -1))

        def steps(counts: Array) -> Array:
            return -(-counts[head, tile].max() // tiling.blocks)

        softmax = lax.fori_loop(0, steps(block_counts), visit_blocks, empty_softmax(own_queries))
        softmax = lax.fori_loop(0, steps(column_blocks), visit_columns, softmax)
        return outputs.at[head, tile].set(normalized(softmax).astype(queries.dtype))

    live = jnp.count_nonzero(block_counts)
    outputs = lax.fori_loop(0, -(-live // together), attend_tiles, zeros_after(tiled))
    return outputs.transpose(1, 2, 0, 3).reshape(queries.shape)
