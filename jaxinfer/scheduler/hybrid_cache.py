"""The cache of a hybrid model: pages for its attention layers, and states for its recurrent ones.

A page only grows, but a state is overwritten by every token. So whatever must return to an earlier
token needs a snapshot, which is a state that its sequence has moved on from:

- A prefix hit resumes at the end of a page for which a snapshot was published.
- A fork starts from a snapshot of the end of its parent's prompt.
- A step with drafts writes a state after each, and the last accepted one is kept.

States come from one pool of fixed size. Only a running sequence's own is ever required. Where no
other is free, there is no snapshot or there are no drafts, and tokens are computed again instead.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxinfer.scheduler.batch import Chunk, RowStates
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.pages import PagePool, PoolName
from jaxinfer.scheduler.policies.policy import Policy
from jaxinfer.scheduler.prefix_cache import resumable_pages, reusable_tokens
from jaxinfer.scheduler.scheduled_batch import ScheduledBatch
from jaxinfer.scheduler.sequence import Sequence

MIN_STATES = 2  # A lone sequence must be able to start from a snapshot.


@dataclass(slots=True)
class _Held:
    """The states that one sequence holds."""

    own: int | None = None  # Its next step writes here. A waiting fork has none yet.
    source: int | None = None  # Its next step reads this snapshot, and not its own state.
    for_forks: int | None = None  # It is set aside for the snapshot at the end of the prompt.
    for_drafts: list[int] = field(default_factory=list)
    # By their number of tokens, the snapshots that are not committed, and the last that was.
    snapshots: dict[int, int] = field(default_factory=dict)
    checkpoints: tuple[int, ...] = ()  # Its chunks end at these positions, to leave snapshots.

    def all(self) -> list[int]:
        single = [state for state in (self.own, self.source, self.for_forks) if state is not None]
        return [*single, *self.for_drafts, *self.snapshots.values()]


class HybridCache(KVCache, Policy):
    def __init__(
        self, pages_by_pool: Mapping[PoolName, int], page_size: int, num_states: int
    ) -> None:
        super().__init__(pages_by_pool, page_size)
        self.states = PagePool(num_states, window=None)
        # New prompts leave these free, or a full batch would have no room for any snapshot.
        self._num_spare = max(num_states // 8, min(2, num_states // 3))
        self._held: dict[Sequence, _Held] = {}

    @property
    def pages_in_use(self) -> int:
        return super().pages_in_use + self.states.size - self.states.num_free

    def policies(self) -> list[Policy]:
        return [self]

    def admit(self, sequence: Sequence) -> bool:
        if sequence.page_tables:
            return self._admit_fork_with_state(sequence)
        num_spare = self._num_spare if self._held else 0
        if self.states.num_free <= num_spare or not super().admit(sequence):
            return False
        held = self._held[sequence] = _Held(checkpoints=self._checkpoints(sequence))
        if num_pages := sequence.num_computed_tokens // self.page_size:
            held.source = self._snapshot_after(sequence, num_pages)
            assert held.source is not None
            self.states.share(held.source)
        if self.states.num_free:
            held.own = self.states.allocate()
        else:  # The snapshot was the last free state, so it stops being one.
            self._take_over_source(held)
        if sequence.pending_forks and self.states.num_free:
            held.for_forks = self.states.allocate()
        return True

    def can_fork(self, parent: Sequence) -> bool:
        return super().can_fork(parent) and self._committed_state(parent) is not None

    def fork(self, parent: Sequence, child: Sequence) -> None:
        super().fork(parent, child)
        source = self._committed_state(parent)
        assert source is not None
        self.states.share(source)
        self._held[child] = _Held(source=source)

    def may_fit_drafts(self, count: int) -> bool:
        return self.states.num_free >= count

    def reserve_drafts(self, sequence: Sequence, count: int) -> bool:
        if not self.may_fit_drafts(count) or not super().reserve_drafts(sequence, count):
            return False
        self._held[sequence].for_drafts = [self.states.allocate() for _ in range(count)]
        return True

    def accept_drafts(self, sequence: Sequence, count: int) -> None:
        if not (held := self._held.get(sequence)):  # It ended with one of them.
            return
        if count:
            assert held.own is not None
            held.own, held.for_drafts[count - 1] = held.for_drafts[count - 1], held.own
        self._release_drafts(held)

    def commit(self, sequence: Sequence, end: int) -> None:
        super().commit(sequence, end)
        snapshots = self._held[sequence].snapshots
        if end in snapshots and end % self.page_size == 0:
            self.states.publish(snapshots[end], sequence.page_hashes[end // self.page_size - 1])
        self._release_passed_snapshots(sequence)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        for state in self._held.pop(sequence, _Held()).all():
            self.states.release(state)

    def forget_prefixes(self) -> None:
        super().forget_prefixes()
        self.states.forget_all()

    def limit_chunk(self, sequence: Sequence, wanted: int) -> int:
        start = sequence.num_computed_tokens
        ahead = (end - start for end in self._held[sequence].checkpoints if end > start)
        return min([wanted, *ahead])

    def extend_batch(self, scheduled: ScheduledBatch, running: list[Sequence]) -> None:
        """Names each row's states. What is freed here can be written by a later step only."""
        batch = scheduled.batch
        for sequence in scheduled.decoding:
            held = self._held[sequence]
            if held.snapshots:
                self._release_passed_snapshots(sequence)
            if held.for_drafts and not batch.draft_rows:  # Another row found no room for its own.
                self._release_drafts(held)
            batch.states.append(self._next_row(held, is_first=False))
        for sequence, chunk in zip(scheduled.prefilling, batch.chunks, strict=True):
            held = self._held[sequence]
            batch.states.append(self._next_row(held, is_first=chunk.start == 0))
            if chunk.samples and held.for_forks is not None:
                self.states.release(held.for_forks)
                held.for_forks = None
            if self.states.num_free and self._wants_snapshot(sequence, chunk):
                self._take_snapshot(held, chunk.end)

    def _num_cached_pages(self, sequence: Sequence) -> int:
        counts = reversed(resumable_pages(sequence, self.pools, self.page_size))
        return next(n for n in counts if not n or self._snapshot_after(sequence, n) is not None)

    def _checkpoints(self, sequence: Sequence) -> tuple[int, ...]:
        """Later prompts are likeliest to resume in three places: where this one parts from those
        whose pages are cached, as after a system prompt, where its scoring begins, and at its last
        page."""
        shared = resumable_pages(sequence, self.pools, self.page_size)[-1] * self.page_size
        ends = shared, reusable_tokens(sequence), len(sequence.token_ids) - 1
        return tuple(end - end % self.page_size for end in ends)

    def _wants_snapshot(self, sequence: Sequence, chunk: Chunk) -> bool:
        if chunk.samples:  # The parent's next step is launched before its forks are made.
            return bool(chunk.num_forks) and chunk.end + 1 < sequence.max_length
        return chunk.end % self.page_size == 0

    def _snapshot_after(self, sequence: Sequence, num_pages: int) -> int | None:
        return self.states.find(sequence.page_hashes[num_pages - 1])

    def _committed_state(self, sequence: Sequence) -> int | None:
        """The state after the committed tokens, if nothing will overwrite it."""
        held = self._held[sequence]
        position = sequence.num_committed_tokens
        # A sequence that has sampled its last token, as a beam has, never runs again.
        is_final = position == sequence.num_computed_tokens == sequence.max_length - 1
        return held.snapshots.get(position, held.own if is_final else None)

    def _admit_fork_with_state(self, sequence: Sequence) -> bool:
        held = self._held[sequence]
        assert held.source is not None
        is_last_holder = self.states.is_exclusive(held.source)
        if not (is_last_holder or self.states.num_free) or not super().admit(sequence):
            return False
        if is_last_holder:
            self._take_over_source(held)
        else:
            held.own = self.states.allocate()
        return True

    def _take_over_source(self, held: _Held) -> None:
        assert held.source is not None
        self.states.forget(held.source)
        held.own = held.source
        held.source = None

    def _next_row(self, held: _Held, is_first: bool) -> RowStates:
        assert held.own is not None
        source = None if is_first else held.own
        if held.source is not None:
            source = held.source
            self.states.release(source)
            held.source = None
        return RowStates(source, (held.own, *held.for_drafts))

    def _take_snapshot(self, held: _Held, position: int) -> None:
        """What the step writes becomes the snapshot, and the sequence goes on in another state."""
        assert held.own is not None
        self.states.share(held.own)
        held.snapshots[position] = held.own
        held.source = held.own
        held.own = self.states.allocate()

    def _release_passed_snapshots(self, sequence: Sequence) -> None:
        """Forks are made only at the last committed token."""
        snapshots = self._held[sequence].snapshots
        for position in [end for end in snapshots if end < sequence.num_committed_tokens]:
            self.states.release(snapshots.pop(position))

    def _release_drafts(self, held: _Held) -> None:
        while held.for_drafts:
            self.states.release(held.for_drafts.pop())
