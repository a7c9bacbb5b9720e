"""How much of a prompt the KV cache keeps, and how much of that an output token reads."""

from collections import Counter
from functools import lru_cache

from jaxinfer.model.cache import PagedCacheSpec
from jaxinfer.model.spec import ModelSpec
from jaxinfer.outputs import CacheUse


class CacheMeter:
    """The figures follow from the settings and the lengths, so the device is not asked."""

    def __init__(self, spec: ModelSpec, page_size: int) -> None:
        self._layers = Counter(cache for cache in spec.paged_caches if cache.owner is None)
        self._plan = spec.cut_plan
        self._page_size = page_size
        self.after_prompt = lru_cache(maxsize=1024)(self._after_prompt)

    def _after_prompt(self, context_length: int, prompt_length: int) -> CacheUse:
        num_kept = num_bytes = num_read = num_dense = 0
        for cache, count in self._layers.items():
            dense = min(prompt_length, cache.window or prompt_length)
            kept = dense - self._num_dropped(cache, context_length)
            budget = cache.options.decode_budget
            num_kept += count * kept
            num_bytes += count * kept * cache.bytes_per_token
            num_read += count * (self._num_selected(kept, budget) if budget else kept)
            num_dense += count * dense
        return CacheUse(num_kept / self._layers.total(), num_bytes, num_read / num_dense)

    def _num_dropped(self, cache: PagedCacheSpec, context_length: int) -> int:
        pool = cache.options.compressed_pool
        if not (pool and self._plan) or context_length <= self._plan.budget:
            return 0
        return context_length - self._plan.budgets_at(context_length)[pool.index]

    def _num_selected(self, num_kept: int, budget: int) -> int:
        """The page of the output token itself is one of those that it reads."""
        most_full_pages = budget // self._page_size - 1
        return min(num_kept, most_full_pages * self._page_size + num_kept % self._page_size)
