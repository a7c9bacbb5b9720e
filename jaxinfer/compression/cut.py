"""A cut of one sequence in one layer: each KV head packs its own choice into the same pages."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxinfer.compression.head import CachedHead
from jaxinfer.compression.scores import KeyScorer
from jaxinfer.model import quest
from jaxinfer.model.cache import PAGE_AXES, PagedCache
from jaxinfer.model.sharding import head_layout, partition, query_groups
from pallas_kernels import AttentionOptions, compact_pages, page_size_of, read_pages


class CutSettings(NamedTuple):
    scorer: KeyScorer
    window: int  # These last tokens are always kept,
    sinks: int  # and so are these first ones.
    options: AttentionOptions
    dtype: str
    mesh: Mesh


class CutInputs(NamedTuple):
    slot: Int[Array, ""]
    layer: Int[Array, ""]
    position: Int[Array, ""]
    length: Int[Array, ""]
    num_kept: Int[Array, ""]
    scales: Float[Array, "2"]  # Of an FP8 cache's keys and values. Otherwise they are 1.
    page_table: Int[Array, " pages"]
    new_pages: Int[Array, " new_pages"]  # Padding has distinct ids past the last page.


@jax.named_scope("kv_compression")
def cut(settings: CutSettings, cache: PagedCache, inputs: CutInputs) -> PagedCache:
    mesh = settings.mesh
    head_ids = np.maximum(head_layout(cache.heads, mesh.shape).kv.ravel(), 0)
    by_head = partition("kv_heads")
    return jax.shard_map(
        lambda *arrays: _cut_on_device(settings, *arrays),
        mesh=mesh,
        in_specs=(partition(*PAGE_AXES), partition(), by_head, by_head),
        out_specs=partition(*PAGE_AXES),
        check_vma=False,
    )(cache, inputs, _window_queries(settings, cache, inputs), head_ids)


def _window_queries(
    settings: CutSettings, cache: PagedCache, inputs: CutInputs
) -> Float[Array, "kv_heads group window head_size"]:
    """Every copy of a KV head gets all of its queries, so that the mesh changes no choice."""
    window = settings.window
    groups = np.concatenate(query_groups(cache.heads, settings.mesh.shape))
    if not window:
        return jnp.zeros((*groups.shape, 0, cache.pages.shape[-1]))
    places = inputs.slot * window + (inputs.position + jnp.arange(window)) % window
    return cache.recent_queries[places][:, groups].transpose(1, 2, 0, 3).astype(jnp.float32)


def _cut_on_device(
    settings: CutSettings, cache: PagedCache, inputs: CutInputs, queries: Array, head_ids: Array
) -> PagedCache:
    keys, values = read_pages(cache.pages, inputs.page_table[None], settings.dtype)
    is_cached = jnp.arange(keys.shape[2])[:, None] < inputs.length
    num_places = len(inputs.new_pages) * page_size_of(cache.pages)

    def choose_for_head(arrays: tuple[Array, ...]) -> Array:
        *entries, head_queries, index = arrays
        head_keys, head_values = (
            jnp.where(is_cached, stored.astype(jnp.float32) * scale, 0)
            for stored, scale in zip(entries, inputs.scales, strict=True)
        )
        head = CachedHead(
            head_keys,
            head_values,
            head_queries,
            inputs.length,
            inputs.layer,
            index,
            settings.options,
        )
        return _choose(settings, head, inputs.num_kept, num_places)

    # Taking the heads in turn bounds the memory of their scores.
    chosen = lax.map(choose_for_head, (keys[0], values[0], queries, head_ids))
    pages = compact_pages(cache.pages, inputs.page_table, chosen, inputs.new_pages)
    cache = replace(cache, pages=pages)
    return cache if cache.key_bounds is None else quest.bound_keys(cache, inputs.new_pages)


def _choose(
    settings: CutSettings, head: CachedHead, num_kept: Array, num_places: int
) -> Int[Array, " num_places"]:
    """Returns the places to keep in ascending order, and then padding. Of equals, the first win."""
    largest = jnp.finfo(jnp.float32).max
    scores = jnp.nan_to_num(jnp.asarray(settings.scorer(head), jnp.float32), nan=-largest)
    is_forced = (head.places < settings.sinks) | (head.places >= head.length - settings.window)
    scores = jnp.where(head.places < head.length, jnp.where(is_forced, jnp.inf, scores), -jnp.inf)
    _, ranked = lax.top_k(scores, num_places)
    return jnp.sort(jnp.where(jnp.arange(num_places) < num_kept, ranked, head.length - 1))
