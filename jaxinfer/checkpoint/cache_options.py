"""Gives each layer's cache what the settings ask for, and refuses a model that cannot have it."""

import logging
from dataclasses import replace

from jaxinfer.config import EngineConfig
from jaxinfer.model.cache import CacheOptions, Fp8Scales, PagedCacheSpec
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.spec import ModelSpec
from jaxinfer.scheduler.cut_plan import CutPlan

logger = logging.getLogger(__name__)


def with_cache_options(spec: ModelSpec, config: EngineConfig) -> ModelSpec:
    """Eviction and sparse decode leave layers with a sliding window as they are."""
    is_fp8 = config.kv_cache_dtype == "fp8"
    if not (is_fp8 or config.kv_compression or config.sparse_decode):
        return spec
    full_layers = [
        layer
        for layer, cache in enumerate(spec.caches)
        if isinstance(cache, PagedCacheSpec) and not cache.window
    ]
    _refuse_obstacles(spec, config, full_layers)
    options = [CacheOptions(fp8=Fp8Scales() if is_fp8 else None)] * len(spec.layers)
    plan = None
    if config.kv_compression:
        plan = CutPlan.from_settings(config.kv_compression, len(full_layers))
        _warn_of_a_flat_pyramid(plan)
        for index, layer in enumerate(full_layers):
            pool = plan.pools[min(index, len(plan.pools) - 1)]
            changed = replace(options[layer], compressed_pool=pool, num_recent_queries=plan.window)
            options[layer] = changed
    if settings := config.sparse_decode:
        sparse_layers = [layer for layer in full_layers if layer >= settings.dense_layers]
        if not sparse_layers:
            raise ValueError(f"sparse_decode: dense_layers {settings.dense_layers} leaves no layer")
        for layer in sparse_layers:
            options[layer] = replace(options[layer], decode_budget=settings.budget)
    return replace(spec, cache_options=tuple(options), cut_plan=plan)


def _refuse_obstacles(spec: ModelSpec, config: EngineConfig, full_layers: list[int]) -> None:
    caches = spec.paged_caches
    latent = {"a latent cache": any(cache.value_size for cache in caches)}
    for_both = latent | {
        "layers that share keys and values": any(cache.owner is not None for cache in caches),
        "a sliding window in every layer": not full_layers,
    }
    mixers = [spec.layers[layer].mixer for layer in full_layers]
    obstacles = {}
    if config.kv_cache_dtype == "fp8":
        obstacles["kv_cache_dtype='fp8'"] = latent
    if config.kv_compression:
        obstacles["kv_compression"] = for_both | {
            "recurrent layers": bool(spec.recurrent_caches),
            "a mixer that is no Attention": not all(
                isinstance(mixer, Attention) for mixer in mixers
            ),
        }
    if config.sparse_decode:
        has_sinks = any(cache.has_sinks for cache in caches)
        obstacles["sparse_decode"] = for_both | {"attention sinks": has_sinks}
    for setting, candidates in obstacles.items():
        if found := [name for name, is_present in candidates.items() if is_present]:
            raise ValueError(f"{setting} is not supported for a model with {found[0]}")


def _warn_of_a_flat_pyramid(plan: CutPlan) -> None:
    if plan.beta and plan.budget / plan.beta < plan.window:
        logger.warning(
            "pyramidkv's last layer would keep budget / beta = %.3g tokens, fewer than the window "
            "of %d, so after a long prompt every layer keeps the budget, as with snapkv; raise the "
            "budget, or lower beta or the window",
            plan.budget / plan.beta, plan.window,
        )  # fmt: skip
