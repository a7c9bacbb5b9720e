"""Gives each layer's cache what the settings ask for, and refuses a model that cannot have it."""

import logging
import math
import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jaxinfer.checkpoint.sources import StoredTensor
from jaxinfer.checkpoint.transformers_layout import index_by_name
from jaxinfer.config import EngineConfig
from jaxinfer.model.cache import CacheOptions, Fp8Scales, PagedCacheSpec
from jaxinfer.model.family import Family
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.spec import ModelSpec
from jaxinfer.scheduler.cut_plan import CutPlan

logger = logging.getLogger(__name__)

# The groups are the layer, and "k", "v" or "kv".
_SCALE = re.compile(r"layers\.(\d+)\.self_attn\.(?:\w+_proj\.)?(k|v|kv)_scale")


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


def with_stored_scales(
    spec: ModelSpec, tensors: Iterable[StoredTensor], family: Family
) -> ModelSpec:
    """An FP8 cache takes the scales that the checkpoint was calibrated with, where it has any."""
    options = list(spec.cache_options)
    for name, tensor in index_by_name(tensors, spec, family).items():
        if not (match := _SCALE.fullmatch(name)):
            continue
        values = np.unique(np.asarray(tensor.read(), np.float32))
        if len(values) != 1:
            raise ValueError(
                f"kv_cache_dtype='fp8' takes one scale for a layer's keys and one for its values, "
                f"and {tensor.name} has {len(values)}"
            )
        scale = float(values[0])
        if not 0 < scale < math.inf:
            raise ValueError(f"{tensor.name} is {scale}, which cannot scale an FP8 cache")
        layer = int(match[1])
        changes = {kind: scale for kind in Fp8Scales._fields if kind[0] in match[2]}
        scales = (options[layer].fp8 or Fp8Scales())._replace(**changes)
        options[layer] = replace(options[layer], fp8=scales)
    return replace(spec, cache_options=tuple(options))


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
            "a mixer that is no Attention": not all(isinstance(own, Attention) for own in mixers),
        }
    if config.sparse_decode:
        has_sinks = any(cache.has_sinks for cache in caches)
        obstacles["sparse_decode"] = for_both | {"attention sinks": has_sinks}
    for setting, own in obstacles.items():
        if found := [name for name, is_present in own.items() if is_present]:
            raise ValueError(f"{setting} is not supported for a model with {found[0]}")


def _warn_of_a_flat_pyramid(plan: CutPlan) -> None:
    if plan.beta and plan.budget / plan.beta < plan.window:
        logger.warning(
            "pyramidkv's last layer would keep budget / beta = %.3g tokens, fewer than the window "
            "of %d, so after a long prompt every layer keeps the budget, as with snapkv; raise the "
            "budget, or lower beta or the window",
            plan.budget / plan.beta, plan.window,
        )  # fmt: skip
