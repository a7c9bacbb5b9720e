"""Sparse prefill: when a prompt's segments run, and the statistics of their attention."""

from jaxinfer.scheduler.batch import Chunk, SparseStats
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.policies.policy import Policy
from jaxinfer.scheduler.scheduled_batch import ScheduledBatch
from jaxinfer.scheduler.sequence import Sequence


class SparsePrefill(Policy):
    """Each segment runs in its own batch, so that other requests cannot change its rounding and
    with that the keys that it selects. Segments take turns with everything else."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._had_last_step = False
        self._num_turns = 0
        # For each prompt with segments left, the sum over those that are committed or cached.
        self._stats: dict[Sequence, SparseStats] = {}
        # The same by the page that ends a segment, so that a prefix hit reports the same figures.
        self._stats_by_page: dict[int | None, SparseStats] = {}

    def on_admit(self, sequence: Sequence) -> None:
        self._stats.pop(sequence, None)
        if sequence.next_segment_length:
            page = self._cache.last_cached_page(sequence)
            self._stats[sequence] = self._stats_by_page.get(page, SparseStats())

    def on_finish(self, sequence: Sequence) -> None:
        self._stats.pop(sequence, None)

    def extend_batch(self, scheduled: ScheduledBatch, running: list[Sequence]) -> None:
        self._had_last_step = any(chunk.sparse for chunk in scheduled.batch.chunks)

    def stays_out_of_shared_step(self, sequence: Sequence) -> bool:
        return sequence.next_segment_length > 0

    def holds_up_admission(self, running: list[Sequence]) -> bool:
        """Those behind a sparse prompt wait for it, and may then hit its pages."""
        return bool(self._stats) and any(sequence in self._stats for sequence in running)

    def claim_step(self, running: list[Sequence], is_idle: bool) -> tuple[Sequence, int] | None:
        """The sparse prompts of several clients take turns."""
        if not self._stats or (self._had_last_step and not is_idle):
            return None
        prompts = [sequence for sequence in running if sequence.next_segment_length]
        if not prompts:
            return None
        prompt = prompts[self._num_turns % len(prompts)]
        self._num_turns += 1
        return prompt, prompt.next_segment_length

    def commit_segment(
        self, sequence: Sequence, chunk: Chunk, stats: SparseStats
    ) -> SparseStats | None:
        """Follows the commit of a segment's pages. The last returns the whole prompt's figures."""
        total = self._stats.pop(sequence).plus(stats)
        if len(chunk.token_ids) == sequence.segment_size:
            self._stats_by_page[self._cache.last_cached_page(sequence)] = total
        if chunk.end == sequence.context_length:
            return total
        self._stats[sequence] = total
        return None
