"""Gives waiting sequences a slot and their cached pages, and takes both back when it must."""

from jaxinfer.scheduler.counts import Counts
from jaxinfer.scheduler.fair_share import FairShare
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.sequence import Caller, Sequence

# So many sequences may go past one that waits for pages. Then all wait, so that it runs at last.
MAX_OVERTAKES = 64


class Admission:
    """Pages and slots are freed at once, even with a step in flight: the device runs steps in
    order, so that step's writes land before those of the next owner."""

    def __init__(
        self, cache: KVCache, max_sequences: int, counts: Counts, original_rope_length: int | None
    ) -> None:
        self.fair_share = FairShare()
        self.running: list[Sequence] = []  # the last is the first to give way
        self.paused: list[Sequence] = []  # they keep their slots and pages until those are needed
        self._counts = counts
        self._cache = cache
        self._original_rope_length = original_rope_length
        self._free_slots = list(range(max_sequences))
        self._lacked_pages: Sequence | None = None  # the first candidate, while it does not fit
        self._overtakes = 0

    def pause(self, caller: Caller) -> None:
        """Nothing more is computed for the call until it is resumed."""
        self.fair_share.pause(caller)
        for sequence in [own for own in self.running if own.caller is caller]:
            self.running.remove(sequence)
            self.paused.append(sequence)
            self.fair_share.count_running(caller, -1)

    def resume(self, caller: Caller) -> None:
        self.fair_share.resume(caller)
        for sequence in [own for own in self.paused if own.caller is caller]:
            self.paused.remove(sequence)
            self.running.append(sequence)
            self.fair_share.count_running(caller, 1)

    def begin_step(self) -> None:
        """Ranks the running sequences, and evicts those that must leave."""
        if self._original_rope_length:
            self._restart_past_rope_limit()
        self.fair_share.rank(self.running)
        self._preempt_for_fairness()

    def admit_next(self) -> bool:
        """Returns whether a sequence has joined the end of `running`."""
        candidates = self.fair_share.candidates()
        if not candidates:
            return False
        # Those behind a sparse prompt wait for it, and may then hit its pages.
        if any(own.committed < own.prompt_length for own in self.running if own.segment):
            return False
        first = candidates[0]
        if self._admit(first):
            return True
        if not self._free_slots:
            return False
        if first is not self._lacked_pages:
            self._lacked_pages = first
            self._overtakes = 0
        # A large prompt that does not fit must not shut out every small one.
        small = self.fair_share.smallest_idle() if self._overtakes < MAX_OVERTAKES else None
        if small and 2 * len(small.tokens) <= len(first.tokens) and self._admit(small):
            self._overtakes += 1
            return True
        return False

    def admit_beside(self, prefilling: list[Sequence], token_budget: int) -> None:
        """A long prompt would otherwise take the whole budget, and let no other call in."""
        for candidate in self.fair_share.candidates():
            if self._may_start_beside(candidate, prefilling, token_budget):
                self._admit(candidate)
                return

    def make_room(self, sequence: Sequence, wanted: int) -> int:
        """Takes pages only from those ranked after the sequence, so the first always advances."""
        while not (count := self._cache.reserve(sequence, wanted)):
            victim = (self.paused or self.running)[-1]
            if victim is sequence:
                break
            self.preempt(victim)
        return count

    def preempt(self, sequence: Sequence) -> None:
        self.evict(sequence)
        self.fair_share.add_first(sequence)
        self._counts.preemptions += 1

    def evict(self, sequence: Sequence) -> None:
        if sequence in self.paused:
            self.paused.remove(sequence)
        else:
            self.running.remove(sequence)
            self.fair_share.count_running(sequence.caller, -1)
        self._cache.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.leave_device()

    def _admit(self, sequence: Sequence) -> bool:
        if self._original_rope_length:
            sequence.choose_rope(self._original_rope_length)
        while not (self._free_slots and self._cache.admit(sequence)):
            if not self.paused:
                return False
            self.preempt(self.paused[-1])
        if sequence is self._lacked_pages:
            self._lacked_pages = None
        self.fair_share.start(sequence)
        sequence.slot = self._free_slots.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            # The samples of a prompt share one list for as long as they wait.
            sequence.tokens = list(sequence.tokens)
        self.running.append(sequence)
        return True

    def _may_start_beside(
        self, candidate: Sequence, prefilling: list[Sequence], token_budget: int
    ) -> bool:
        uncomputed = [own.num_uncomputed_tokens for own in (candidate, *prefilling)]
        if not self._cache.has_room_for(uncomputed):
            return False
        if len(candidate.tokens) <= token_budget:
            return all(own.caller is not candidate.caller for own in prefilling)
        # A client's long prompts go one by one, so that each can hit the pages of the last.
        return all(own.caller.client != candidate.caller.client for own in prefilling)

    def _restart_past_rope_limit(self) -> None:
        """Such a sequence is computed again from its start, with the extended frequencies."""
        for sequence in [own for own in self.running if len(own.tokens) > own.rope_limit]:
            self.evict(sequence)
            self.fair_share.add_first(sequence)

    def _preempt_for_fairness(self) -> None:
        """While a call waits, one that has more than its share gives up a sequence a step."""
        if self.paused or not self.running:
            return
        for candidate in self.fair_share.candidates():
            lacks_pages = candidate is self._lacked_pages
            if self._free_slots and not lacks_pages:
                return
            rivals = self.fair_share.rivals(candidate, self.running)
            # One long prompt must not clear the pool of shorter sequences.
            if rivals and (not lacks_pages or _num_tokens(rivals) > len(candidate.tokens)):
                self.preempt(rivals[-1])
                return


def _num_tokens(sequences: list[Sequence]) -> int:
    return sum(len(sequence.tokens) for sequence in sequences)
