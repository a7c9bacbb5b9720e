"""How many pages the KV pool gets, and how many states a hybrid model has beside them."""

import bisect
import logging
from collections import Counter
from collections.abc import Mapping

from jaxinfer.model.sharding import MeshShape
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.devices import FRACTION_VARIABLES, allocator_fraction
from jaxinfer.runner.host_memory import GIB, host_memory
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.scheduler.hybrid_cache import MIN_STATES
from jaxinfer.scheduler.kv_cache import pages_for_window
from jaxinfer.scheduler.pages import CompressedPool, PoolName, window_of
from jaxinfer.utils.rounding import cdiv

logger = logging.getLogger(__name__)

# Offsets into one array are 32-bit in places, and would wrap silently.
MAX_ELEMENTS = 2**31 - 1
USUAL_OUTPUT = 256  # A pyramid's pools are sized for outputs of so many tokens.
PYRAMID_SIZES = 4  # Its pools come in so many sizes, since each compiles cuts of its own.
STATES_PER_SEQUENCE = 3  # Its own, and snapshots of its prompt's last page and of its end.


class PoolSizer:
    """Turns a budget of bytes into a number of pages for each pool. Sizes are for one device."""

    def __init__(self, spec: ModelSpec, shapes: StepShapes, mesh_shape: MeshShape) -> None:
        self._shapes = shapes
        self._widest_window = spec.widest_window
        # A page number stands for a page in every layer of its pool.
        self._page_bytes: Counter[PoolName] = Counter()
        for cache in spec.paged_caches:
            self._page_bytes[cache.pool] += cache.bytes_per_page(shapes.page_size, mesh_shape)
        elements = (
            cache.elements_per_page(shapes.page_size, mesh_shape) for cache in spec.paged_caches
        )
        self._max_pages = MAX_ELEMENTS // max(elements)
        recurrent = spec.recurrent_caches
        self.state_bytes = sum(cache.bytes_per_state(mesh_shape) for cache in recurrent)
        elements = (cache.elements_per_state(mesh_shape) for cache in recurrent)
        self._max_states = MAX_ELEMENTS // max(elements, default=1)

    def bytes_for(self, sequences: int) -> int:
        """What this many sequences of the full length need."""
        pages = sequences * self._page_bytes_for_one()
        # States take a quarter of any budget, until there are as many as can be used.
        states = max(self._useful_states(sequences) * self.state_bytes, cdiv(pages, 3))
        most = self._useful_states(max(sequences, self._shapes.max_sequences)) * self.state_bytes
        return pages + min(states, most)

    def bytes_of(self, pages: Mapping[PoolName, int]) -> int:
        target = sum(size * pages[pool] for pool, size in self._page_bytes.items())
        return target + pages.get(self._widest_window, 0) * self._shapes.draft_page_bytes

    def cpu_budget(self) -> int:
        """It is modest: 1 GiB, or one full sequence if a quarter of the memory allows."""
        budget = min(max(GIB, self.bytes_for(1)), host_memory() // 4)
        return min(budget, self.bytes_for(self._shapes.max_sequences))

    def num_states(self, budget: int) -> int:
        """States get half of the budget, or down to a quarter if one sequence needs the pages."""
        if not self.state_bytes:
            return 0
        shapes = self._shapes
        for_one = self._page_bytes_for_one()
        share = max(budget // 4, min(budget // 2, budget - for_one))
        # Pages that even a full batch could not fill are better spent on states.
        share = max(share, budget - shapes.max_sequences * for_one)
        most = min(self._useful_states(shapes.max_sequences), self._max_states)
        return max(MIN_STATES, min(share // self.state_bytes, most))

    def pages(self, budget: int) -> dict[PoolName, int]:
        """For what the states leave of the budget."""
        total = budget
        budget -= self.num_states(total) * self.state_bytes
        # A draft model's pages come out of the budget too, so the target's part is searched for.
        parts = range(self._page_bytes.total(), budget + 1)
        fitting = bisect.bisect(parts, budget, key=lambda part: self.bytes_of(self._split(part)))
        if not fitting:
            least = self.bytes_of(dict.fromkeys(self._page_bytes, 1))
            needs = f"one page takes {least}"
            if self.state_bytes:
                needs += f", beside {MIN_STATES} recurrent states of {self.state_bytes} each"
            raise ValueError(f"a KV pool of {total} bytes is too small: {needs}")
        pages = self._split(parts[fitting - 1])
        if max(pages.values()) > self._max_pages:
            logger.warning(
                "the KV pool is cut to %d pages, to keep a layer's below 2**31 elements",
                self._max_pages,
            )
        return {pool: min(count, self._max_pages) for pool, count in pages.items()}

    def _split(self, budget: int) -> dict[PoolName, int]:
        """Every window gets equally many pages, except that full attention gets what one sequence
        needs, and all that the sliding windows could not use."""
        page_bytes = self._page_bytes
        equal_share = budget // page_bytes.total()
        windowed = [pool for pool in page_bytes if window_of(pool)]
        full = [pool for pool in page_bytes if not window_of(pool)]
        if not full:
            return dict.fromkeys(page_bytes, equal_share)
        if not windowed:
            return self._split_among_full(full, budget)
        windowed_bytes = sum(page_bytes[pool] for pool in windowed)
        full_for_one = sum(page_bytes[pool] * self._pages_for_one(pool) for pool in full)
        for_one = max(map(self._pages_for_one, windowed))
        beside_full = (budget - full_for_one) // windowed_bytes
        useful = for_one * self._shapes.max_sequences
        each = min(equal_share, useful, max(for_one, beside_full))
        rest = budget - windowed_bytes * each
        return dict.fromkeys(page_bytes, each) | self._split_among_full(full, rest)

    def _split_among_full(self, pools: list[PoolName], budget: int) -> dict[PoolName, int]:
        """Only a pyramid has several pools. Each must hold a whole prompt, and what is left goes
        by what their decoding sequences hold."""
        page_bytes = self._page_bytes
        all_bytes = sum(page_bytes[pool] for pool in pools)
        for_a_prompt = min(budget // all_bytes, self._pages_for_one(pools[0]))
        held = {pool: USUAL_OUTPUT + _budget_of(pool) for pool in pools}
        shares = {pool: cdiv(PYRAMID_SIZES * own, max(held.values())) for pool, own in held.items()}
        share_bytes = sum(share * page_bytes[pool] for pool, share in shares.items())
        rest = budget - for_a_prompt * all_bytes
        return {pool: for_a_prompt + rest * share // share_bytes for pool, share in shares.items()}

    def _page_bytes_for_one(self) -> int:
        return self.bytes_of({pool: self._pages_for_one(pool) for pool in self._page_bytes})

    def _useful_states(self, sequences: int) -> int:
        drafting = min(sequences, self._shapes.drafting_sequences)
        return STATES_PER_SEQUENCE * sequences + drafting * self._shapes.draft_tokens

    def _pages_for_one(self, pool: PoolName) -> int:
        shapes = self._shapes
        plan = shapes.cut_plan
        window = window_of(pool)
        if window is None:
            is_cut = plan and plan.budget < shapes.max_length
            # A first cut writes to pages of its own.
            for_cut = cdiv(plan.most_kept + 1, shapes.page_size) if plan and is_cut else 0
            return shapes.max_pages + for_cut
        # A chunk in flight and the next both hold pages beyond the committed window.
        reach = window + 2 * max(shapes.max_tokens, shapes.segment or 0)
        return min(shapes.max_pages, pages_for_window(reach, shapes.page_size))


def _budget_of(pool: PoolName) -> int:
    return pool.budget if isinstance(pool, CompressedPool) else 0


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
