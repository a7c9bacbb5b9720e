"""What every replica and every host of an engine has in common."""

from dataclasses import dataclass

from jax.sharding import Mesh

from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.scheduler.compressed_cache import CompressedCache
from jaxinfer.scheduler.counts import Counts
from jaxinfer.scheduler.hybrid_cache import HybridCache
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.pages import PoolName
from jaxinfer.scheduler.policies.extras_room import ExtrasLimits
from jaxinfer.scheduler.policies.speculation import DraftLimits
from jaxinfer.scheduler.scheduler import Scheduler
from pallas_kernels import Backend


@dataclass(frozen=True)
class Layout:
    spec: ModelSpec
    shapes: StepShapes
    backend: Backend
    meshes: list[Mesh]  # One for each replica.
    pages_by_pool: dict[PoolName, int]
    weight_bytes: int  # On each device.
    extras_limits: ExtrasLimits
    left_unquantized: tuple[str, ...] = ()  # See `Stats`.
    num_states: int = 0  # Of a hybrid model.

    def make_scheduler(self, counts: Counts | None = None) -> Scheduler:
        """For one replica, with all of its pages free."""
        shapes = self.shapes
        draft_limits = None
        if shapes.draft_tokens:
            draft_limits = DraftLimits(
                shapes.draft_tokens, shapes.drafting_sequences, shapes.max_length
            )
        return Scheduler(
            self._make_cache(),
            shapes.max_sequences,
            shapes.step_size,
            draft_limits,
            self.spec.original_rope_length,
            counts,
            self.extras_limits,
        )

    def _make_cache(self) -> KVCache:
        shapes = self.shapes
        pages = self.pages_by_pool
        if self.num_states:
            return HybridCache(pages, shapes.page_size, self.num_states)
        if shapes.cut_plan:
            return CompressedCache(pages, shapes.page_size, shapes.segment, shapes.cut_plan)
        return KVCache(pages, shapes.page_size, shapes.segment)
