"""Quest: a decoding token attends only the pages in which its logits could be largest.

Each full page keeps the least and the greatest value of every column of its keys. From these
follows an upper bound on a query's logits in the page. All of this runs on one device's heads.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.model.cache import PagedCache
from jaxinfer.model.sharding import MODEL_AXIS, MeshShape, query_groups
from pallas_kernels import for_cpu, page_size_of, read_pages
from pallas_kernels.utils import cdiv


class Tiling(NamedTuple):
    """The scoring loop's shapes do not depend on the batch, and so neither does its rounding."""

    item_pages: int  # An item is so many pages of one sequence.
    num_items: int  # in each iteration


CPU_TILING = Tiling(512, 1)
GPU_TILING = Tiling(128, 32)


@jax.named_scope("key_bounds")
def bound_keys(cache: PagedCache, page_ids: Int[Array, " count"]) -> PagedCache:
    """Records the bounds of these pages. Ids past the last page are padding."""
    bounds = cache.key_bounds
    keys, _ = read_pages(cache.pages, page_ids[:, None], bounds.dtype)
    found = jnp.stack([keys.min(axis=2), keys.max(axis=2)], axis=2)
    distinct = jnp.where(page_ids < len(bounds), page_ids, len(bounds) + jnp.arange(len(page_ids)))
    return replace(
        cache, key_bounds=bounds.at[distinct].set(found, mode="drop", unique_indices=True)
    )


@jax.named_scope("select_pages")
def select_pages(
    cache: PagedCache,
    queries: Float[Array, "rows heads head_size"],
    page_table: Int[Array, "rows max_pages"],
    lengths: Int[Array, " rows"],
    mesh_shape: MeshShape,
) -> tuple[Int[Array, "rows kv_heads count"], Int[Array, " rows"]]:
    """Returns each KV head's pages in order, the query's own last, and how many keys they hold."""
    assert cache.decode_budget
    page_size = page_size_of(cache.pages)
    count = min(cache.decode_budget // page_size, page_table.shape[1])
    own_column = jnp.maximum(lengths - 1, 0) // page_size
    # A sequence within the budget reads every page, and needs no scores.
    num_to_score = jnp.where(own_column < count, 0, own_column)
    grouped = _by_kv_head(cache, queries, mesh_shape)
    scores = _score_pages(grouped, cache.key_bounds, page_table, num_to_score)

    column = jnp.arange(page_table.shape[1])
    own = own_column[:, None, None]
    scores = jnp.where(column < own, scores, jnp.where(column == own, jnp.inf, -jnp.inf))
    chosen = jnp.sort(lax.top_k(scores, count)[1], axis=2)
    num_skipped = jnp.maximum(own_column + 1 - count, 0)
    page_ids = jnp.take_along_axis(page_table[:, None], chosen, axis=2)
    return page_ids, lengths - num_skipped * page_size


def _by_kv_head(
    cache: PagedCache, queries: Array, mesh_shape: MeshShape
) -> Float[Array, "rows kv_heads group head_size"]:
    """Every copy of a KV head must choose by all of its queries, or the mesh would matter."""
    groups = query_groups(cache.heads, mesh_shape)
    _, num_kv_heads, group_size = groups.shape
    if queries.shape[1] == num_kv_heads * group_size:
        return queries.reshape(len(queries), num_kv_heads, group_size, -1)
    everyones = lax.all_gather(queries, MODEL_AXIS, axis=1, tiled=True)
    return everyones[:, jnp.asarray(groups)[lax.axis_index(MODEL_AXIS)]]


def _score_pages(
    queries: Array, bounds: Array, page_table: Array, num_pages: Int[Array, " rows"]
) -> Float[Array, "rows kv_heads max_pages"]:
    """Sums each group's upper bounds, for a row's first `num_pages`. The rest is unspecified."""
    num_rows, max_pages = page_table.shape
    num_kv_heads = queries.shape[1]
    item_pages, batch_size = CPU_TILING if for_cpu() else GPU_TILING
    item_counts = cdiv(num_pages, item_pages)
    item_ends = jnp.cumsum(item_counts)

    def score_items(iteration: Array, scores: Array) -> Array:
        item = iteration * batch_size + jnp.arange(batch_size)
        row = (item[:, None] >= item_ends).sum(axis=1)  # It is past the last for padding.
        place = item - (item_ends - item_counts).at[row].get(mode="clip")
        columns = place[:, None] * item_pages + jnp.arange(item_pages)
        page_ids = page_table.at[row[:, None], columns].get(mode="clip")
        group = queries.at[row].get(mode="clip").astype(jnp.float32)
        # A negative column of a query is largest with the least key, and a positive one with the
        # greatest.
        weights = jnp.stack([jnp.minimum(group, 0), jnp.maximum(group, 0)], axis=2).sum(axis=3)
        by_head = bounds.at[page_ids[:, None], jnp.arange(num_kv_heads)[:, None]].get(mode="clip")
        found = _weighted_sums(by_head.astype(jnp.float32), weights)
        return scores.at[row, :, place].set(found, mode="drop", unique_indices=True)

    empty = jnp.zeros((num_rows, num_kv_heads, cdiv(max_pages, item_pages), item_pages))
    scores = lax.fori_loop(0, cdiv(item_ends[-1], batch_size), score_items, empty)
    return scores.reshape(num_rows, num_kv_heads, -1)[..., :max_pages]


def _weighted_sums(
    bounds: Float[Array, "items kv_heads pages 2 head_size"],
    weights: Float[Array, "items kv_heads 2 head_size"],
) -> Float[Array, "items kv_heads pages"]:
    if not for_cpu():  # XLA fuses this with the gather of the bounds.
        return (bounds * weights[:, :, None]).sum(axis=(3, 4))
    # On a CPU, a matmul with a second row takes half as long as that sum.
    twice = jnp.stack([weights, weights], axis=2)
    return jnp.einsum("ihpbd,ihrbd->ihpr", bounds, twice)[..., 0]
