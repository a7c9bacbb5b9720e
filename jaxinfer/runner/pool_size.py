"""How many pages the KV pool gets."""

import bisect
import logging
from collections import Counter
from collections.abc import Mapping

import jax.numpy as jnp

from jaxinfer.model.sharding import head_layout
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.devices import FRACTION_VARIABLES, allocator_fraction
from jaxinfer.runner.host_memory import GIB, host_memory
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.scheduler.kv_cache import pages_for_window

logger = logging.getLogger(__name__)

# Offsets into one array are 32-bit in places, and would wrap silently.
MAX_ELEMENTS = 2**31 - 1


class PoolSizer:
    """All sizes are for one device."""

    def __init__(self, spec: ModelSpec, shapes: StepShapes, devices: int) -> None:
        self._shapes, self._widest = shapes, spec.widest_window
        self._layers = Counter(layer.window for layer in spec.layers)
        elements = head_layout(spec, devices).kv.shape[1] * 2 * shapes.page_size * spec.head_size
        self._page_bytes = elements * jnp.dtype(spec.dtype).itemsize  # in one layer
        self._max_pages = MAX_ELEMENTS // elements

    def bytes_for(self, sequences: int) -> int:
        """What this many sequences of the full length need."""
        return sequences * self.bytes_of({w: self._pages_for_one(w) for w in self._layers})

    def bytes_of(self, pages: Mapping[int | None, int]) -> int:
        own = sum(count * pages[window] for window, count in self._layers.items())
        return own * self._page_bytes + pages[self._widest] * self._shapes.draft_page_bytes

    def cpu_budget(self) -> int:
        """Modest: 1 GiB, or one full sequence if a quarter of the memory allows."""
        budget = min(max(GIB, self.bytes_for(1)), host_memory() // 4)
        return min(budget, self.bytes_for(self._shapes.max_sequences))

    def pages(self, budget: int) -> dict[int | None, int]:
        totals = range(self._layers.total(), budget // self._page_bytes + 1)
        fitting = bisect.bisect(totals, budget, key=lambda total: self.bytes_of(self._split(total)))
        if not fitting:
            least = self.bytes_of(dict.fromkeys(self._layers, 1))
            raise ValueError(f"a KV pool of {budget} bytes is too small: one page takes {least}")
        pages = self._split(totals[fitting - 1])
        if max(pages.values()) > self._max_pages:
            logger.warning(
                "the KV pool is cut to %d pages, to keep a layer's below 2**31 elements",
                self._max_pages,
            )
        return {window: min(count, self._max_pages) for window, count in pages.items()}

    def _split(self, total: int) -> dict[int | None, int]:
        """An even split by layer, except that full attention gets what one sequence needs."""
        layers = self._layers
        pages = dict.fromkeys(layers, total // layers.total())
        if len(layers) > 1 and None in layers:
            windows = [window for window in layers if window is not None]
            windowed_layers = layers.total() - layers[None]
            for_one = max(map(self._pages_for_one, windows))
            beside_full = (total - layers[None] * self._pages_for_one(None)) // windowed_layers
            useful = for_one * self._shapes.max_sequences
            each = min(pages[None], useful, max(for_one, beside_full))
            pages |= dict.fromkeys(windows, each)
            pages[None] = (total - windowed_layers * each) // layers[None]
        return pages

    def _pages_for_one(self, window: int | None) -> int:
        shapes = self._shapes
        if window is None:
            return shapes.max_pages
        # A chunk in flight and the next both hold pages beyond the committed window.
        reach = window + 2 * max(shapes.max_tokens, shapes.segment or 0)
        return min(shapes.max_pages, pages_for_window(reach, shapes.page_size))


def gpu_budget(memory: Mapping[str, int], utilization: float, own: int, working: int) -> int:
    """What is left for the pool, given `memory_stats()`, the engine's arrays and a step's needs."""
    limit = memory["bytes_limit"]
    share = int(limit / allocator_fraction() * utilization)
    if share > limit * 1.001:
        logger.warning(
            "JAX had already started with %.0f%% of the GPU, less than gpu_memory_utilization; "
            "set %s=%s before starting Python to use more",
            100 * allocator_fraction(), FRACTION_VARIABLES[0], utilization,
        )  # fmt: skip
    available = min(share, limit - (memory["bytes_in_use"] - own))
    if available <= own + working:
        raise ValueError(
            f"no GPU memory is left for the KV pool: {available / GIB:.1f} GiB are available, the "
            f"model takes {own / GIB:.1f} and a step {working / GIB:.1f}; raise "
            "gpu_memory_utilization or tensor_parallel_size, or lower max_num_batched_tokens. For "
            f"several engines in a process, set {FRACTION_VARIABLES[0]} to the sum of their shares"
        )
    return available - own - working
