"""Spends each step's token budget on closing the gap between known and computed tokens."""

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxinfer.config import adjusts_logits
from jaxinfer.scheduler.batch import (
    NOT_FINITE,
    ON_DEVICE,
    Batch,
    Chunk,
    Decodes,
    History,
    NewPages,
    NewSequence,
    Tally,
)
from jaxinfer.scheduler.fair_share import FairShare, split_evenly
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.sequence import NO_SLOT, Caller, Sequence
from jaxinfer.scheduler.step_size import StepSize

# So many sequences may go past one that waits for pages. Then all wait, so that it runs at last.
MAX_OVERTAKES = 64


@dataclass(slots=True)
class ScheduledBatch:
    """A batch, and whose its rows are.

    A row is stale once its sequence's epoch has risen: it finished or was preempted meanwhile.
    """

    batch: Batch = field(default_factory=Batch)
    decoding: list[Sequence] = field(default_factory=list)
    decoding_epochs: list[int] = field(default_factory=list)
    prefilling: list[Sequence] = field(default_factory=list)
    prefilling_epochs: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.decoding or self.prefilling)


@dataclass(slots=True)
class _Budget:
    """A dense step while it is being filled."""

    tokens: int  # that are left
    limits: dict[Sequence, int]  # for the prompts of calls that share it
    chunk_sizes: dict[Sequence, int] = field(default_factory=dict)  # reserved, but not yet trimmed
    is_short_of_pages: bool = False  # so no sequence is admitted


class Drafting(NamedTuple):
    tokens: int  # for each sequence
    most_sequences: int  # a larger batch gets no drafts
    max_length: int  # of a page table


@dataclass
class Counts:
    """Since the engine started. The names are those of `Stats`."""

    preemptions: int = 0
    computed_tokens: int = 0
    prefilled_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    """At most one batch is uncommitted when the next is scheduled.

    Pages and slots are freed at once, even with a step in flight: the device runs steps in order,
    so that step's writes land before those of the next owner.
    """

    def __init__(
        self,
        cache: KVCache,
        max_sequences: int,
        step_size: StepSize,
        drafting: Drafting | None = None,
        original_rope_length: int | None = None,
    ) -> None:
        self.cache = cache
        self.fair_share = FairShare()
        self.running: list[Sequence] = []  # the last is the first to give way
        self.paused: list[Sequence] = []  # they keep their slots and pages until those are needed
        self.counts = Counts()
        self.drafting = drafting
        self._step_size = step_size
        self._original_rope_length = original_rope_length
        self._ran_segment = False
        self._lacked_pages: Sequence | None = None  # the first candidate, while it does not fit
        self._overtakes = 0
        self._segment_turns = 0  # The sparse prompts of several clients take turns.
        self._free_slots = list(range(max_sequences))

    def add(self, sequence: Sequence) -> None:
        self.fair_share.add(sequence)

    def pause(self, caller: Caller) -> None:
        """Computes nothing more for the call until it is resumed."""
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

    def schedule(self) -> ScheduledBatch:
        """Each sparse segment runs in its own batch, so other requests cannot change its rounding
        and with that its selection. Segments and the other sequences take turns."""
        masked = [sequence for sequence in self.running if sequence.mask is not None]
        if any(map(self._must_wait_for_previous_step, self.running if self.drafting else masked)):
            return ScheduledBatch()
        if self._original_rope_length:
            self._restart_past_rope_limit()
        self.fair_share.rank(self.running)
        self._preempt_for_fairness()
        scheduled = None if self._ran_segment else self._schedule_segment()
        scheduled = scheduled or self._schedule_dense() or self._schedule_segment()
        batch = scheduled.batch
        self._ran_segment = any(chunk.sparse for chunk in batch.chunks)
        self.counts.computed_tokens += batch.num_tokens
        if masked or batch.new_sequences:
            rows = scheduled.decoding + scheduled.prefilling
            batch.masks = {row.slot: row.mask for row in rows if row.mask is not None}
        if self.drafting:
            self._send_new_token_ids(scheduled)
            self._make_room_for_drafts(scheduled, self.drafting)
        return scheduled

    def commit_decodes(self, scheduled: ScheduledBatch, token_ids: list[int]) -> None:
        """Accepts those that are finite and not stale, with the tokens that they sampled."""
        page_size = self.cache.page_size
        eventful_offsets = self.cache.eventful_offsets
        num_generated = 0
        rows = zip(scheduled.decoding, scheduled.decoding_epochs, token_ids, strict=False)
        for sequence, epoch, token in rows:
            if epoch == sequence.epoch and token != NOT_FINITE:
                end = sequence.committed + 1
                if end % page_size in eventful_offsets:
                    self.cache.commit(sequence, end)
                sequence.committed = end
                sequence.tokens.append(token)
                num_generated += 1
        self.counts.generated_tokens += num_generated

    def commit_chunk(
        self, sequence: Sequence, chunk: Chunk, token: int | None, tally: Tally | None = None
    ) -> None:
        """Accepts a chunk that came back finite, and the token that it sampled."""
        if tally:
            sequence.tally = sequence.tally.plus(tally)
        self.cache.commit(sequence, chunk.end)
        self.counts.prefilled_tokens += max(0, min(chunk.end, sequence.prompt_length) - chunk.start)
        if token is not None:
            self.counts.generated_tokens += 1
            sequence.tokens.append(token)
            sequence.scores_prompt = False
            self._start_followers(sequence)

    def record_drafts(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self.counts.drafted_tokens += drafted
        self.counts.accepted_tokens += accepted
        sequence.back_off.record(drafted, accepted)
        sequence.drafts_in_flight = False

    def accept(self, sequence: Sequence, following: int) -> None:
        """The last token was also the draft, so it has been computed, and has drawn `following`."""
        sequence.computed += 1
        self.counts.computed_tokens += 1
        self.counts.generated_tokens += 1
        self.cache.commit(sequence, sequence.computed)
        sequence.tokens.append(following)

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence wherever it is. One that waits is dropped when its turn comes."""
        sequence.finished = True
        if sequence.slot != NO_SLOT:
            self._evict(sequence)
        self._start_followers(sequence)

    def preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self.fair_share.add_first(sequence)
        self.counts.preemptions += 1

    def _must_wait_for_previous_step(self, sequence: Sequence) -> bool:
        """Grammar masks and drafts need the last sampled token on the host. The others wait too,
        or the batch would split in two."""
        if sequence.drafts_in_flight:
            return True
        needs_last_token = sequence.mask is not None or self._wants_drafts(sequence)
        return sequence.has_token_in_flight and needs_last_token

    def _schedule_segment(self) -> ScheduledBatch:
        scheduled = ScheduledBatch()
        sparse = [own for own in self.running if own.segment and own.next_segment]
        if not sparse:
            return scheduled
        sequence = sparse[self._segment_turns % len(sparse)]
        self._segment_turns += 1
        if count := self._make_room(sequence, sequence.next_segment):
            self._add_chunk(scheduled, sequence, count)
        return scheduled

    def _schedule_dense(self) -> ScheduledBatch:
        scheduled = ScheduledBatch()
        self._admit_beside_prefill()
        budget = _Budget(self._step_size.budget, self._prefill_limits())
        preemptions = self.counts.preemptions
        self._reserve_for_running(scheduled, budget)
        budget.is_short_of_pages |= self.counts.preemptions > preemptions
        while budget.tokens and not budget.is_short_of_pages and self._admit_next():
            self._reserve_chunk(self.running[-1], budget)

        self._add_decodes(scheduled)
        num_decodes = len(scheduled.decoding)
        num_tokens = self._step_size.budget - budget.tokens
        room = self._step_size.trim(num_tokens, num_decodes) - num_decodes
        for sequence, reserved in budget.chunk_sizes.items():
            if count := min(reserved, room):
                self._add_chunk(scheduled, sequence, count)
                room -= count
        return scheduled

    def _reserve_for_running(self, scheduled: ScheduledBatch, budget: _Budget) -> None:
        """Making room preempts from the end of `running`, which this loop then never reaches."""
        page_size = self.cache.page_size
        for sequence in self.running:
            if not budget.tokens:
                break
            if not sequence.is_decoding:
                self._reserve_chunk(sequence, budget)
            # The last token is never computed.
            elif (
                sequence.computed + 1 < sequence.max_length
                and sequence.computed < sequence.rope_limit
            ):
                if sequence.computed % page_size or self._next_page(scheduled.batch, sequence):
                    scheduled.decoding.append(sequence)
                    budget.tokens -= 1
                else:
                    budget.is_short_of_pages = True

    def _reserve_chunk(self, sequence: Sequence, budget: _Budget) -> None:
        if sequence.next_segment:  # it will have a step of its own
            return
        wanted = min(budget.limits.get(sequence, sequence.num_uncomputed_tokens), budget.tokens)
        count = self._make_room(sequence, wanted)
        budget.chunk_sizes[sequence] = count
        budget.tokens -= count
        budget.is_short_of_pages |= count < wanted

    def _restart_past_rope_limit(self) -> None:
        """Such a sequence is computed again from its start, with the extended frequencies."""
        for sequence in [own for own in self.running if len(own.tokens) > own.rope_limit]:
            self._evict(sequence)
            self.fair_share.add_first(sequence)

    def _preempt_for_fairness(self) -> None:
        """While a call waits, one that has more than its share gives up a sequence a step."""
        for candidate in self.fair_share.candidates() if self.running and not self.paused else ():
            lacks_pages = candidate is self._lacked_pages
            if self._free_slots and not lacks_pages:
                return
            rivals = self.fair_share.rivals(candidate, self.running)
            # One long prompt must not clear the pool of shorter sequences.
            if rivals and (not lacks_pages or _num_tokens(rivals) > len(candidate.tokens)):
                self.preempt(rivals[-1])
                return

    def _admit_beside_prefill(self) -> None:
        """A long prompt would otherwise take the whole budget, and let no other call in."""
        candidates = self.fair_share.candidates()
        prefilling = self._prefilling() if candidates else []
        if prefilling and (allowed := [c for c in candidates if self._may_overtake(c, prefilling)]):
            self._admit(allowed[0])

    def _prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not sequence.is_decoding]

    def _prefill_limits(self) -> dict[Sequence, int]:
        """Where several calls run, their prompts share what the decodes leave of the budget."""
        prefilling = self._prefilling()
        if not prefilling or len({sequence.caller for sequence in self.running}) < 2:
            return {}
        room = self._step_size.budget - (len(self.running) - len(prefilling))
        wanted = {own: own.num_uncomputed_tokens for own in prefilling if not own.next_segment}
        return split_evenly(room, wanted)

    def _may_overtake(self, candidate: Sequence, prefilling: list[Sequence]) -> bool:
        """A client's long prompts go one by one, so that each can hit the pages of the last."""
        uncomputed = [own.num_uncomputed_tokens for own in (candidate, *prefilling)]
        if not self.cache.has_room_for(uncomputed):
            return False
        if len(candidate.tokens) <= self._step_size.budget:
            return all(own.caller is not candidate.caller for own in prefilling)
        return all(own.caller.client != candidate.caller.client for own in prefilling)

    def _admit_next(self) -> bool:
        candidates = self.fair_share.candidates()
        if not candidates:
            return False
        # Those behind a sparse prompt wait for it, and may then hit its pages.
        if any(seq.committed < seq.prompt_length for seq in self.running if seq.segment):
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

    def _admit(self, sequence: Sequence) -> bool:
        if self._original_rope_length:
            sequence.choose_rope(self._original_rope_length)
        while not (self._free_slots and self.cache.admit(sequence)):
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

    def _make_room(self, sequence: Sequence, wanted: int) -> int:
        """Takes pages only from those ranked after the sequence, so the first always advances."""
        while not (count := self.cache.reserve(sequence, wanted)):
            victim = (self.paused or self.running)[-1]
            if victim is sequence:
                break
            self.preempt(victim)
        return count

    def _next_page(self, batch: Batch, sequence: Sequence) -> bool:
        """Returns whether there is one for the sequence's next token."""
        if not self._make_room(sequence, 1):
            return False
        _send_new_pages(batch, sequence)
        return True

    def _add_decodes(self, scheduled: ScheduledBatch) -> None:
        decoding = scheduled.decoding
        scheduled.decoding_epochs = [sequence.epoch for sequence in decoding]
        scheduled.batch.decodes = Decodes(
            slots=[sequence.slot for sequence in decoding],
            positions=[sequence.computed for sequence in decoding],
            token_ids=[ON_DEVICE] * len(decoding),
        )
        for sequence in decoding:
            sequence.computed += 1

    def _add_chunk(self, scheduled: ScheduledBatch, sequence: Sequence, count: int) -> None:
        start = sequence.computed
        end = start + count
        chunk = Chunk(
            sequence.slot,
            start,
            sequence.tokens[start:end],
            samples=end == len(sequence.tokens),
            sparse=sequence.next_segment > 0,
        )
        if sequence.scores_prompt:
            chunk.targets = sequence.tokens[start + 1 : min(end + 1, sequence.prompt_length)]
        if not sequence.is_on_device:
            scheduled.batch.new_sequences.append(_new_sequence(sequence))
        _send_new_pages(scheduled.batch, sequence)
        scheduled.batch.chunks.append(chunk)
        scheduled.prefilling.append(sequence)
        scheduled.prefilling_epochs.append(sequence.epoch)
        sequence.computed = end
        sequence.is_on_device = True
        sequence.is_decoding = chunk.samples

    def _send_new_token_ids(self, scheduled: ScheduledBatch) -> None:
        for sequence in scheduled.decoding + scheduled.prefilling:
            new_token_ids = sequence.tokens[sequence.num_tokens_sent :]
            scheduled.batch.new_token_ids[sequence.slot] = new_token_ids
            sequence.num_tokens_sent = len(sequence.tokens)

    def _wants_drafts(self, sequence: Sequence) -> bool:
        small = self.drafting is not None and len(self.running) <= self.drafting.most_sequences
        has_use = sequence.computed + 1 < sequence.max_length
        return small and has_use and sequence.may_speculate and not sequence.back_off.pause

    def _make_room_for_drafts(self, scheduled: ScheduledBatch, drafting: Drafting) -> None:
        """Only in a step of decoding alone, and never at the cost of a preemption."""
        rows = [row for row, seq in enumerate(scheduled.decoding) if self._wants_drafts(seq)]
        if scheduled.prefilling or not rows:
            return
        if all(
            sequence.computed == len(sequence.tokens)  # so the host knows the step's token
            and sequence.may_speculate
            and sequence.computed + drafting.tokens <= min(drafting.max_length, sequence.rope_limit)
            and self.cache.reserve(sequence, drafting.tokens) == drafting.tokens
            for sequence in scheduled.decoding
        ):
            scheduled.batch.draft_rows = rows
            for sequence in scheduled.decoding:
                _send_new_pages(scheduled.batch, sequence)
                sequence.drafts_in_flight = True

    def _evict(self, sequence: Sequence) -> None:
        if sequence in self.paused:
            self.paused.remove(sequence)
        else:
            self.running.remove(sequence)
            self.fair_share.count_running(sequence.caller, -1)
        self.cache.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.leave_device()

    def _start_followers(self, leader: Sequence) -> None:
        for follower in reversed(leader.followers):
            self.fair_share.add_first(follower)
        leader.followers = []


def _num_tokens(sequences: list[Sequence]) -> int:
    return sum(len(sequence.tokens) for sequence in sequences)


def _new_sequence(sequence: Sequence) -> NewSequence:
    prompt_length = sequence.prompt_length
    history = None
    if adjusts_logits(sequence.params):
        history = History(sequence.tokens[:prompt_length], sequence.tokens[prompt_length:])
    return NewSequence(
        slot=sequence.slot,
        params=sequence.params,
        prompt_length=prompt_length,
        num_computed_tokens=sequence.computed,
        seed=sequence.seed,
        sample_index=sequence.index,
        stop_ids=sequence.stop_ids,
        history=history,
        extended_rope=sequence.extended_rope,
    )


def _send_new_pages(batch: Batch, sequence: Sequence) -> None:
    for pool, table in enumerate(sequence.tables):
        first = max(table.num_sent, table.first_held)
        if pages := table.pages[first:]:
            batch.new_pages.append(NewPages(sequence.slot, pool, first, pages))
        table.num_sent = len(table.pages)
