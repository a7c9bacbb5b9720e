"""How many pages the KV pool gets."""

import bisect
import logging
from collections import Counter
from collections.abc import Mapping

from jaxinfer.model.sharding import MeshShape
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.devices import FRACTION_VARIABLES, allocator_fraction
from jaxinfer.runner.host_memory import GIB, host_memory
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.scheduler.kv_cache import pages_for_window

logger = logging.getLogger(__name__)

# Offsets into one array are 32-bit in places, and would wrap silently.
MAX_ELEMENTS = 2**31 - 1


class PoolSizer:
    """Turns a budget of bytes into a number of pages for each window. Sizes are for one device."""

    def __init__(self, spec: ModelSpec, shapes: StepShapes, mesh_shape: MeshShape) -> None:
        self._shapes = shapes
        self._widest_window = spec.widest_window
        # A page number stands for a page in every layer that has its window.
        self._page_bytes: Counter[int | None] = Counter()
        for cache in spec.caches:
            self._page_bytes[cache.window] += cache.bytes_per_page(shapes.page_size, mesh_shape)
        elements = (cache.elements_per_page(shapes.page_size, mesh_shape) for cache in spec.caches)
        self._max_pages = MAX_ELEMENTS // max(elements)

    def bytes_for(self, sequences: int) -> int:
        """What this many sequences of the full length need."""
        pages = {window: self._pages_for_one(window) for window in self._page_bytes}
        return sequences * self.bytes_of(pages)

    def bytes_of(self, pages: Mapping[int | None, int]) -> int:
        target = sum(size * pages[window] for window, size in self._page_bytes.items())
        return target + pages[self._widest_window] * self._shapes.draft_page_bytes

    def cpu_budget(self) -> int:
        """It is modest: 1 GiB, or one full sequence if a quarter of the memory allows."""
        budget = min(max(GIB, self.bytes_for(1)), host_memory() // 4)
        return min(budget, self.bytes_for(self._shapes.max_sequences))

    def pages(self, budget: int) -> dict[int | None, int]:
        # A draft model's pages come out of the budget too, so the target's part is searched for.
        parts = range(self._page_bytes.total(), budget + 1)
        fitting = bisect.bisect(parts, budget, key=lambda part: self.bytes_of(self._split(part)))
        if not fitting:
            least = self.bytes_of(dict.fromkeys(self._page_bytes, 1))
            raise ValueError(f"a KV pool of {budget} bytes is too small: one page takes {least}")
        pages = self._split(parts[fitting - 1])
        if max(pages.values()) > self._max_pages:
            logger.warning(
                "the KV pool is cut to %d pages, to keep a layer's below 2**31 elements",
                self._max_pages,
            )
        return {window: min(count, self._max_pages) for window, count in pages.items()}

    def _split(self, budget: int) -> dict[int | None, int]:
        """Every window gets equally many pages, except that full attention gets what one sequence
        needs, and all that the sliding windows could not use."""
        page_bytes = self._page_bytes
        equal_share = budget // page_bytes.total()
        windows = [window for window in page_bytes if window is not None]
        if not windows or None not in page_bytes:
            return dict.fromkeys(page_bytes, equal_share)
        windowed_bytes = page_bytes.total() - page_bytes[None]
        for_one = max(map(self._pages_for_one, windows))
        beside_full = (budget - page_bytes[None] * self._pages_for_one(None)) // windowed_bytes
        useful = for_one * self._shapes.max_sequences
        each = min(equal_share, useful, max(for_one, beside_full))
        pages = dict.fromkeys(page_bytes, each)
        pages[None] = (budget - windowed_bytes * each) // page_bytes[None]
        return pages

    def _pages_for_one(self, window: int | None) -> int:
        shapes = self._shapes
        if window is None:
            return shapes.max_pages
        # A chunk in flight and the next both hold pages beyond the committed window.
        reach = window + 2 * max(shapes.max_tokens, shapes.segment or 0)
        return min(shapes.max_pages, pages_for_window(reach, shapes.page_size))


def gpu_budget(memory: Mapping[str, int], utilization: float, held: int, working: int) -> int:
    """What is left for the pool, given `memory_stats()`, the engine's arrays and a step's needs."""
    limit = memory["bytes_limit"]
    share = int(limit / allocator_fraction() * utilization)
    if share > limit * 1.001:
        logger.warning(
            "JAX had already started with %.0f%% of the GPU, less than gpu_memory_utilization; "
            "set %s=%s before starting Python to use more",
            100 * allocator_fraction(), FRACTION_VARIABLES[0], utilization,
        )  # fmt: skip
    available = min(share, limit - (memory["bytes_in_use"] - held))
    if available <= held + working:
        raise ValueError(
            f"no GPU memory is left for the KV pool: {available / GIB:.1f} GiB are available, the "
            f"model takes {held / GIB:.1f} and a step {working / GIB:.1f}; raise "
            "gpu_memory_utilization or tensor_parallel_size, or lower max_num_batched_tokens. For "
            f"several engines in a process, set {FRACTION_VARIABLES[0]} to the sum of their shares"
        )
    return available - held - working
