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
        num_kept = num_bytes = num_dense = 0
        num_read = 0.0
        for cache, count in self._layers.items():
            dense = min(prompt_length, cache.window or prompt_length)
            kept = dense - self._num_dropped(cache, context_length)
            bounds = kept // self._page_size * cache.heads.num_kv_heads * cache.bytes_per_bounds
            num_kept += count * kept
            num_bytes += count * (kept * cache.bytes_per_token + bounds)
            num_read += count * self._num_read(cache, kept, bounds)
            num_dense += count * dense
        return CacheUse(num_kept / self._layers.total(), num_bytes, num_read / num_dense)

    def _num_dropped(self, cache: PagedCacheSpec, context_length: int) -> int:
        pool = cache.options.compressed_pool
        if not (pool and self._plan) or context_length <= self._plan.budget:
            return 0
        return context_length - self._plan.budgets_at(context_length)[pool.index]

    def _num_read(self, cache: PagedCacheSpec, num_kept: int, bounds_bytes: int) -> float:
        """Sparse decode reads its own page, the selected ones, and the bounds of all."""
        budget_pages = (cache.options.decode_budget or 0) // self._page_size
        num_full_pages, in_own_page = divmod(num_kept, self._page_size)
        if not 0 < budget_pages <= num_full_pages:
            return num_kept
        selected = (budget_pages - 1) * self._page_size
        return in_own_page + selected + bounds_bytes / cache.bytes_per_token
