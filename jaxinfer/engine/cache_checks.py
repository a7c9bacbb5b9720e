"""Refuses settings of eviction and sparse decode that do not suit the engine's pages."""

from jaxinfer.compression.scores import check_key_scorer, make_key_scorer
from jaxinfer.config import EngineConfig
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.cuts import FEWEST_PAGES
from jaxinfer.runner.shapes import StepShapes


def check_cache_methods(config: EngineConfig, spec: ModelSpec, shapes: StepShapes) -> None:
    if spec.decode_budget and spec.decode_budget < 2 * shapes.page_size:
        raise ValueError(
            f"sparse_decode's budget of {spec.decode_budget} must hold two pages of block_size "
            f"{shapes.page_size}: the token's own, and one to choose"
        )
    if settings := config.kv_compression:
        cache = next(cache for cache in spec.paged_caches if cache.options.compressed_pool)
        group_size = cache.num_heads // cache.heads.num_kv_heads
        queries_shape = group_size, settings.window or 0, cache.head_size
        check_key_scorer(make_key_scorer(settings), FEWEST_PAGES * shapes.page_size, queries_shape)
