"""Spends each step's token budget on closing the gap between known and computed tokens."""

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxinfer.config.sampling import adjusts_logits
from jaxinfer.scheduler.admission import Admission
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
from jaxinfer.scheduler.counts import Counts
from jaxinfer.scheduler.fair_share import split_evenly
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.sequence import NO_SLOT, Sequence
from jaxinfer.scheduler.step_size import StepSize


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


class Scheduler:
    """At most one batch is uncommitted when the next is scheduled."""

    def __init__(
        self,
        cache: KVCache,
        max_sequences: int,
        step_size: StepSize,
        drafting: Drafting | None = None,
        original_rope_length: int | None = None,
        counts: Counts | None = None,
    ) -> None:
        self.cache = cache
        self.counts = counts or Counts()
        self.admission = Admission(cache, max_sequences, self.counts, original_rope_length)
        self.running = self.admission.running
        self.drafting = drafting
        self._step_size = step_size
        self._ran_segment = False
        self._segment_turns = 0  # The sparse prompts of several clients take turns.

    def add(self, sequence: Sequence) -> None:
        self.admission.fair_share.add(sequence)

    def schedule(self) -> ScheduledBatch:
        """Each sparse segment runs in its own batch, so other requests cannot change its rounding
        and with that its selection. Segments and the other sequences take turns."""
        masked = [sequence for sequence in self.running if sequence.mask is not None]
        if any(map(self._must_wait_for_previous_step, self.running if self.drafting else masked)):
            return ScheduledBatch()
        self.admission.begin_step()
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
            self.admission.evict(sequence)
        self._start_followers(sequence)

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
        if count := self.admission.make_room(sequence, sequence.next_segment):
            self._add_chunk(scheduled, sequence, count)
        return scheduled

    def _schedule_dense(self) -> ScheduledBatch:
        scheduled = ScheduledBatch()
        if prefilling := self._prefilling():
            self.admission.admit_beside(prefilling, self._step_size.budget)
        budget = _Budget(self._step_size.budget, self._share_prefill())
        preemptions = self.counts.preemptions
        self._reserve_for_running(scheduled, budget)
        budget.is_short_of_pages |= self.counts.preemptions > preemptions
        while budget.tokens and not budget.is_short_of_pages and self.admission.admit_next():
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
        count = self.admission.make_room(sequence, wanted)
        budget.chunk_sizes[sequence] = count
        budget.tokens -= count
        budget.is_short_of_pages |= count < wanted

    def _share_prefill(self) -> dict[Sequence, int]:
        """Where several calls run, their prompts share what the decodes leave of the budget."""
        prefilling = self._prefilling()
        if not prefilling or len({sequence.caller for sequence in self.running}) < 2:
            return {}
        room = self._step_size.budget - (len(self.running) - len(prefilling))
        wanted = {own: own.num_uncomputed_tokens for own in prefilling if not own.next_segment}
        return split_evenly(room, wanted)

    def _prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not sequence.is_decoding]

    def _next_page(self, batch: Batch, sequence: Sequence) -> bool:
        """Returns whether there is one for the sequence's next token."""
        if not self.admission.make_room(sequence, 1):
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

    def _start_followers(self, leader: Sequence) -> None:
        for follower in reversed(leader.followers):
            self.admission.fair_share.add_first(follower)
        leader.followers = []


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
