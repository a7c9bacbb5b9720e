"""Sparse attention in plain XLA. A tile is one head's block of queries.

Tiles with about as many keys run together, so that a heavy head does not hold up the light ones.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.gpu.architecture import for_cpu
from pallas_kernels.gpu.tuning import current_tuning
from pallas_kernels.online_softmax import SoftmaxState, attend_block, init_softmax, normalize
from pallas_kernels.options import AttentionOptions, is_visible
from pallas_kernels.paged_attention.pages import KEYS, VALUES, as_floats, plane_of
from pallas_kernels.sparse_attention.index import (
    BLOCK,
    Span,
    SparseIndex,
    column_counts,
    gather_columns,
    listed_blocks,
)
from pallas_kernels.utils import zeros_after


class Tiling(NamedTuple):
    """How many tiles run together, and how many key blocks each takes in one iteration."""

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
    sinks: Array | None,
    options: AttentionOptions,
) -> Array:
    tiling = CPU_TILING if for_cpu() else gpu_tiling()
    return _attend(queries, pages, page_table, span, index, sinks, options=options, tiling=tiling)


def _attend(
    queries: Array,
    pages: Array,
    page_table: Array,
    span: Span,
    index: SparseIndex,
    sinks: Array | None,
    options: AttentionOptions,
    tiling: Tiling,
) -> Array:
    num_heads, num_query_blocks, _ = index.blocks.shape
    _, num_kv_heads, num_planes, page_size, head_size = pages.shape
    planes = [plane_of(k_or_v, num_planes) for k_or_v in (KEYS, VALUES)]
    batch_size = min(tiling.tiles, num_heads * num_query_blocks)
    run_size = math.gcd(page_size, BLOCK)
    runs = pages.reshape(*pages.shape[:3], page_size // run_size, run_size, head_size)
    tiled = queries.reshape(num_query_blocks, BLOCK, num_heads, head_size).transpose(2, 0, 1, 3)
    blocks, block_counts = listed_blocks(index)
    columns = gather_columns(index, pages, page_table)
    columns = columns.reshape(num_heads, num_planes, -1, BLOCK, head_size)
    column_mask = index.column_mask.reshape(num_heads, num_query_blocks, -1, BLOCK)
    column_blocks = -(-column_counts(index) // BLOCK)  # rounded up
    order = jnp.argsort(block_counts.ravel(), descending=True)

    def attend_tiles(iteration: Array, outputs: Array) -> Array:
        tile_ids = lax.dynamic_slice_in_dim(order, iteration * batch_size, batch_size)
        head, tile = jnp.divmod(tile_ids, num_query_blocks)
        tile_queries = tiled[head, tile]
        first_query = (span.start + tile * BLOCK)[:, None]
        heads = head[:, None]
        tiles = tile[:, None]

        def add(
            softmax: SoftmaxState, keys_and_values: list[Array], visible: Array
        ) -> SoftmaxState:
            keys, values = (
                as_floats(stored, k_or_v, queries.dtype).reshape(batch_size, -1, head_size)
                for k_or_v, stored in enumerate(keys_and_values)
            )
            written = visible.any(axis=1)
            return attend_block(
                softmax, tile_queries, keys, values, visible, written, options, queries.dtype
            )

        def visit_blocks(step: Array, softmax: SoftmaxState) -> SoftmaxState:
            list_positions = step * tiling.blocks + jnp.arange(tiling.blocks)
            block_ids = blocks.at[heads, tiles, list_positions].get(mode="clip")
            keys = (block_ids[..., None] * BLOCK + jnp.arange(BLOCK)).reshape(batch_size, -1)
            page_index, offset = jnp.divmod(keys[:, ::run_size], page_size)
            page = page_table.at[page_index].get(mode="clip")
            kv_head = heads // (len(tiled) // num_kv_heads)
            keys_and_values = [
                runs.at[page, kv_head, plane, offset // run_size].get(mode="clip")
                for plane in planes
            ]
            is_listed = (list_positions < block_counts[heads, tiles]).repeat(BLOCK, axis=1)
            keys = jnp.where(is_listed & (keys < span.end), keys, span.end + BLOCK)
            distance = (first_query + jnp.arange(BLOCK))[..., None] - keys[:, None]
            return add(softmax, keys_and_values, is_visible(distance, options.window))

        def visit_columns(step: Array, softmax: SoftmaxState) -> SoftmaxState:
            list_positions = step * tiling.blocks + jnp.arange(tiling.blocks)
            keys_and_values = [
                columns.at[heads, plane, list_positions].get(mode="clip") for plane in planes
            ]
            visible = column_mask.at[heads, tiles, list_positions].get(
                mode="fill", fill_value=False
            )
            return add(softmax, keys_and_values, visible.reshape(batch_size, 1, -1))

        def num_steps(counts: Array) -> Array:
            return -(-counts[head, tile].max() // tiling.blocks)  # rounded up

        tile_sinks = None if sinks is None else jnp.take(sinks, head)[:, None, None]
        softmax = init_softmax(tile_queries, options, tile_sinks)
        softmax = lax.fori_loop(0, num_steps(block_counts), visit_blocks, softmax)
        softmax = lax.fori_loop(0, num_steps(column_blocks), visit_columns, softmax)
        return outputs.at[head, tile].set(normalize(softmax).astype(queries.dtype))

    num_live_tiles = jnp.count_nonzero(block_counts)
    num_iterations = -(-num_live_tiles // batch_size)  # rounded up
    outputs = lax.fori_loop(0, num_iterations, attend_tiles, zeros_after(tiled))
    return outputs.transpose(1, 2, 0, 3).reshape(queries.shape)
