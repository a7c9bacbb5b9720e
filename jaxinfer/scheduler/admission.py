"""Gives waiting sequences a slot and their cached pages, and takes both back when it must."""

import sys

from jaxinfer.scheduler.counts import Counts
from jaxinfer.scheduler.fair_share import FairShare
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.policies.policy import Policy
from jaxinfer.scheduler.sequence import NO_SLOT, Caller, Sequence, Status

# So many sequences may go past one that waits for pages. Then all wait, so that it runs at last.
MAX_OVERTAKES = 64


class Admission:
    """A sequence that holds anything is in one of three collections:

    - `running` ones have a slot and pages, and are scheduled.
    - `paused` ones have both too, but nobody reads their output.
    - `parked` ones have pages and no slot. They are waiting forks, and suspended beams.

    To evict a sequence is to take all that it holds, and to preempt it is to queue it again as
    well. Pages are taken first from the parked, then from the paused, and then from the last that
    runs. Whoever loses them computes its tokens again, but for what is still cached.

    Pages and slots are freed at once, even with a step in flight. The device runs steps in order,
    so that step's writes land before those of the next owner.
    """

    def __init__(
        self,
        cache: KVCache,
        max_sequences: int,
        policies: list[Policy],
        counts: Counts,
        original_rope_length: int | None,
    ) -> None:
        self.fair_share = FairShare()
        self.running: list[Sequence] = []
        self.paused: list[Sequence] = []
        self.parked: dict[Sequence, None] = {}  # An ordered set, with the oldest first.
        self._cache = cache
        self._policies = policies
        self._counts = counts
        self._original_rope_length = original_rope_length
        self._max_forks = max_sequences
        self._free_slots = list(range(max_sequences))
        self._lacked_pages: Sequence | None = None  # The first candidate, while it does not fit.
        self._overtakes = 0

    def set_paused(self, callers: set[Caller]) -> None:
        """Nothing more is computed for these calls, and any other that was paused goes on."""
        if callers == self.fair_share.paused:
            return
        self.fair_share.set_paused(callers)
        for sequence in [seq for seq in self.paused if seq.caller not in callers]:
            self.paused.remove(sequence)
            self._start_running(sequence)
        for sequence in [seq for seq in self.running if seq.caller in callers]:
            self._stop_running(sequence)
            self.paused.append(sequence)

    def begin_step(self) -> None:
        """Ranks the running sequences, and evicts those that must leave."""
        if self._original_rope_length:
            self._restart_past_rope_limit()
        self.fair_share.rank(self.running)
        self._preempt_for_fairness()

    def admit_next(self) -> bool:
        """Returns whether a sequence has joined the end of `running`."""
        candidates = self._candidates()
        if not candidates:
            return False
        first = candidates[0]
        if self._admit(first):
            return True
        if not self._free_slots:
            return False
        if not self._policies_allow(first):
            # Those with no extras cannot keep it waiting, and any other might.
            plain = self.fair_share.next_without_extras()
            return bool(plain and not self._forks_too_many(plain) and self._admit(plain))
        if first is not self._lacked_pages:
            self._lacked_pages = first
            self._overtakes = 0
        # A large prompt that does not fit must not shut out every small one.
        small = self.fair_share.smallest_idle() if self._overtakes < MAX_OVERTAKES else None
        if not small or 2 * len(small.token_ids) > len(first.token_ids):
            return False
        if self._admit(small):
            self._overtakes += 1
            return True
        return False

    def admit_beside(self, prefilling: list[Sequence], token_budget: int) -> None:
        """A long prompt would otherwise take the whole budget, and let no other call in."""
        for candidate in self._candidates():
            if self._may_start_beside(candidate, prefilling, token_budget):
                self._admit(candidate)
                return

    def num_forks_at_once(self, sequence: Sequence) -> int:
        """More could not run together, and each takes a copy of the prompt's tokens."""
        return min(len(sequence.pending_forks or ()), self._max_forks)

    def add_fork(self, parent: Sequence, child: Sequence) -> None:
        """A parent that has lost its pages has none to share, and the child just waits."""
        child.num_cached_tokens = parent.num_committed_tokens
        child.admitted_at = parent.admitted_at
        if self._cache.can_fork(parent):
            child.extended_rope = parent.extended_rope
            self._cache.fork(parent, child)
            self.parked[child] = None
        self.fair_share.add_first(child)

    def suspend(self, sequence: Sequence) -> None:
        """Frees the sequence's slot. It keeps its pages for its forks, and never runs again."""
        self._free_slot(sequence)
        sequence.status = Status.SUSPENDED
        self.parked[sequence] = None

    def make_room(self, sequence: Sequence, wanted: int) -> int:
        """Takes pages only from those ranked after the sequence, so the first always advances."""
        while not (count := self._cache.reserve(sequence, wanted)):
            if self.parked:
                self.evict(next(iter(self.parked)))
                continue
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
        """Takes whatever the sequence has of a slot and of pages."""
        if sequence.slot != NO_SLOT:
            self._free_slot(sequence)
            sequence.status = Status.WAITING
        self.parked.pop(sequence, None)
        self._cache.release(sequence)

    def _candidates(self) -> list[Sequence]:
        return [seq for seq in self.fair_share.candidates() if not self._forks_too_many(seq)]

    def _forks_too_many(self, candidate: Sequence) -> bool:
        """A call starts no further prompt with forks while those that it runs will fill the batch.

        Otherwise one step could end a batch of prompts, and make a batch of forks for each.
        """
        if not candidate.pending_forks:
            return False
        caller = candidate.caller
        parents = [seq for seq in self.running if seq.pending_forks and seq.caller is caller]
        return sum(map(self.num_forks_at_once, parents)) >= self._max_forks

    def _admit(self, sequence: Sequence) -> bool:
        if self._original_rope_length:
            self._choose_rope(sequence, self._original_rope_length)
        while not self._policies_allow(sequence):
            if not (holders := [paused for paused in self.paused if paused.extras]):
                return False
            self.preempt(holders[-1])
        while not (self._free_slots and self._cache.admit(sequence)):
            if self._free_slots and (victim := self._parked_in_the_way_of(sequence)):
                self.evict(victim)
            elif self.paused:
                self.preempt(self.paused[-1])
            else:
                return False
        if sequence is self._lacked_pages:
            self._lacked_pages = None
        self.parked.pop(sequence, None)
        self.fair_share.take(sequence)
        sequence.slot = self._free_slots.pop()
        sequence.status = Status.ADMITTED
        if sequence.num_cached_tokens is None:  # It has never run, and is no fork.
            sequence.num_cached_tokens = sequence.num_computed_tokens
            sequence.token_ids = list(sequence.token_ids)  # Its siblings have the same list.
        self._start_running(sequence)
        for policy in self._policies:
            policy.on_admit(sequence)
        return True

    def _policies_allow(self, sequence: Sequence) -> bool:
        return all(policy.may_admit(sequence) for policy in self._policies)

    def _parked_in_the_way_of(self, candidate: Sequence) -> Sequence | None:
        """A call keeps its own parked sequences as long as running ones may yet free pages."""
        if not self.running and not self.paused:
            return next(iter(self.parked), None)
        return next((seq for seq in self.parked if seq.caller is not candidate.caller), None)

    def _start_running(self, sequence: Sequence) -> None:
        self.running.append(sequence)
        self.fair_share.count_running(sequence.caller, 1)

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.fair_share.count_running(sequence.caller, -1)

    def _free_slot(self, sequence: Sequence) -> None:
        if sequence in self.paused:
            self.paused.remove(sequence)
        else:
            self._stop_running(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = NO_SLOT
        sequence.epoch += 1

    def _may_start_beside(
        self, candidate: Sequence, prefilling: list[Sequence], token_budget: int
    ) -> bool:
        uncomputed = [sequence.num_uncomputed_tokens for sequence in (candidate, *prefilling)]
        if not self._cache.has_room_for(uncomputed):
            return False
        if candidate.num_uncomputed_tokens <= token_budget:
            return all(sequence.caller is not candidate.caller for sequence in prefilling)
        # A client's long prompts go one by one, so that each can hit the pages of the last.
        return all(sequence.caller.client != candidate.caller.client for sequence in prefilling)

    def _choose_rope(self, sequence: Sequence, original_length: int) -> None:
        extended = len(sequence.token_ids) > original_length
        if extended != sequence.extended_rope:
            # Keys of the two kinds must never mix, so a fork that crosses the limit starts afresh.
            self.evict(sequence)
            sequence.page_hashes.clear()
        sequence.extended_rope = extended
        sequence.rope_limit = sys.maxsize if extended else original_length

    def _restart_past_rope_limit(self) -> None:
        """Such a sequence is computed again from its start, with the extended frequencies."""
        for sequence in [seq for seq in self.running if len(seq.token_ids) > seq.rope_limit]:
            self.evict(sequence)
            self.fair_share.add_first(sequence)

    def _preempt_for_fairness(self) -> None:
        """While a call waits, one that has more than its share gives up a sequence a step."""
        if self.paused or not self.running:
            return
        candidates = self._candidates()
        if not all(map(self._policies_allow, candidates)):  # Those with extras then wait in turn.
            candidates = [candidate for candidate in candidates if not candidate.extras]
        for candidate in candidates:
            lacks_pages = candidate is self._lacked_pages
            if self._free_slots and not lacks_pages:
                return
            rivals = self.fair_share.rivals(candidate, self.running)
            # One long prompt must not clear the pool of shorter sequences.
            if rivals and (not lacks_pages or _num_tokens(rivals) > len(candidate.token_ids)):
                self.preempt(rivals[-1])
                return


def _num_tokens(sequences: list[Sequence]) -> int:
    return sum(len(sequence.token_ids) for sequence in sequences)
