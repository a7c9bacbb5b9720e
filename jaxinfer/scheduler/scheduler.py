"""Decides what each step computes, and takes in what it sampled.

There are no prefill and decode phases. A sequence has known tokens and computed tokens, and each
step spends a token budget on closing the gap. Chunked prefill, prefix hits, forks and recomputing
after a preemption are all that one mechanism.
"""

from dataclasses import dataclass, field

from jaxinfer.scheduler.admission import Admission
from jaxinfer.scheduler.batch import NOT_FINITE, Chunk
from jaxinfer.scheduler.counts import Counts
from jaxinfer.scheduler.fair_share import split_evenly
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.policies.extras_room import ExtrasLimits, ExtrasRoom
from jaxinfer.scheduler.policies.policy import Policy
from jaxinfer.scheduler.policies.shared_contexts import SharedContexts
from jaxinfer.scheduler.policies.sparse_decode import OneTokenAtATime
from jaxinfer.scheduler.policies.sparse_prefill import SparsePrefill
from jaxinfer.scheduler.policies.speculation import DraftLimits, Speculation
from jaxinfer.scheduler.policies.token_masks import TokenMasks
from jaxinfer.scheduler.scheduled_batch import ScheduledBatch
from jaxinfer.scheduler.sequence import Sequence, Status
from jaxinfer.scheduler.step_size import StepSize


@dataclass(slots=True)
class _Budget:
    """A shared step while it is being filled."""

    tokens_left: int
    # Where the prompts of several calls share the step, each has a limit.
    limits: dict[Sequence, int] = field(default_factory=dict)
    decoding: list[Sequence] = field(default_factory=list)
    chunk_sizes: dict[Sequence, int] = field(default_factory=dict)
    is_short_of_pages: bool = False


class Scheduler:
    """At most one batch is uncommitted when the next is scheduled."""

    def __init__(
        self,
        cache: KVCache,
        max_sequences: int,
        step_size: StepSize,
        draft_limits: DraftLimits | None = None,
        original_rope_length: int | None = None,
        counts: Counts | None = None,
        extras_limits: ExtrasLimits | None = None,
    ) -> None:
        self.cache = cache
        self.counts = counts or Counts()
        self.sparse = SparsePrefill(cache)
        self.speculation = Speculation(draft_limits, cache, self.counts) if draft_limits else None
        shared_contexts = SharedContexts(cache.page_size, self._run_next)
        self._policies: list[Policy] = [
            TokenMasks(),
            shared_contexts,
            self.sparse,
            OneTokenAtATime(),
        ]
        if self.speculation:
            self._policies.append(self.speculation)
        if extras_limits:
            self._policies.append(ExtrasRoom(extras_limits))
        self._policies += cache.policies()
        self.admission = Admission(
            cache, max_sequences, self._policies, self.counts, original_rope_length
        )
        self.running = self.admission.running
        self._step_size = step_size

    def add(self, sequence: Sequence) -> None:
        if not any(policy.holds_back(sequence) for policy in self._policies):
            self.admission.fair_share.add(sequence)

    def schedule(self) -> ScheduledBatch:
        """Returns the next step's batch, which is empty if nothing can run now."""
        if any(policy.must_wait_for_previous_step(self.running) for policy in self._policies):
            return ScheduledBatch()
        self.admission.begin_step()
        scheduled = (
            self._schedule_claimed(is_idle=False)
            or self._schedule_shared()
            or self._schedule_claimed(is_idle=True)
        )
        for policy in self._policies:
            policy.extend_batch(scheduled, self.running)
        self.counts.computed_tokens += scheduled.batch.num_tokens
        return scheduled

    def commit_decodes(self, scheduled: ScheduledBatch, token_ids: list[int]) -> None:
        """Appends the sampled token of each decode that is finite and not stale."""
        # This runs for every token, so it calls the cache only where a page fills or is freed.
        page_size = self.cache.page_size
        eventful_offsets = self.cache.eventful_offsets
        num_generated = 0
        rows = zip(scheduled.decoding, scheduled.decoding_epochs, token_ids, strict=False)
        for sequence, epoch, token in rows:
            if epoch == sequence.epoch and token != NOT_FINITE:
                end = sequence.num_committed_tokens + 1
                if end % page_size in eventful_offsets:
                    self.cache.commit(sequence, end)
                sequence.num_committed_tokens = end
                sequence.token_ids.append(token)
                num_generated += 1
        self.counts.generated_tokens += num_generated

    def commit_chunk(
        self, sequence: Sequence, chunk: Chunk, token_ids: list[int]
    ) -> list[Sequence]:
        """Takes a chunk that came back finite, and what it sampled: nothing, or a token for the
        sequence and one for each of its forks. Returns the sequence of each token."""
        self.cache.commit(sequence, chunk.end)
        self.counts.prefilled_tokens += max(0, min(chunk.end, sequence.prompt_length) - chunk.start)
        if not token_ids:
            return []
        self.counts.generated_tokens += len(token_ids)
        sequence.token_ids.append(token_ids[0])
        sequence.needs_prompt_logprobs = False
        sequence.needs_prompt_states = False
        if not sequence.pending_forks:
            return [sequence]
        forks = [sequence.pending_forks.popleft() for _ in range(chunk.num_forks)]
        self._pass_on_pending_forks(sequence)
        # Each goes to the front of the queue, so the first must come last.
        for fork, token in reversed(list(zip(forks, token_ids[1:], strict=True))):
            if not fork.is_finished:
                self.fork(sequence, fork, token)
        return [sequence, *forks]

    def fork(self, parent: Sequence, child: Sequence, token: int) -> None:
        """Starts the child with the parent's committed tokens and one of its own.

        It shares the parent's full pages and copies the last, and is the next of its call to run.
        """
        child.token_ids = [*parent.token_ids[:-1], token]
        self.admission.add_fork(parent, child)

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence wherever it is. One that waits is dropped when its turn comes."""
        self.admission.evict(sequence)
        sequence.status = Status.FINISHED
        self._pass_on_pending_forks(sequence)
        for policy in self._policies:
            policy.on_finish(sequence)
        # Its request lives on until the last sample ends, and a long prompt takes megabytes.
        sequence.token_ids = []
        sequence.page_hashes = []

    def _schedule_claimed(self, is_idle: bool) -> ScheduledBatch:
        """A step that a policy claims for one sequence, such as a sparse segment."""
        scheduled = ScheduledBatch()
        for policy in self._policies:
            if claim := policy.claim_step(self.running, is_idle):
                sequence, wanted = claim
                if count := self.admission.make_room(sequence, wanted):
                    self._add_chunk(scheduled, sequence, count)
                    break
        return scheduled

    def _schedule_shared(self) -> ScheduledBatch:
        """The running sequences take their tokens first, and new ones are admitted to the rest."""
        scheduled = ScheduledBatch()
        budget = _Budget(self._step_size.budget)
        if prefilling := self._prefilling():
            self.admission.admit_beside(prefilling, self._step_size.budget)
            budget.limits = self._share_prefill()
        self._reserve_for_running(scheduled, budget)
        while self._may_admit(budget) and self.admission.admit_next():
            self._reserve_chunk(self.running[-1], budget)

        self._add_decodes(scheduled, budget.decoding)
        num_decodes = len(budget.decoding)
        num_tokens = self._step_size.budget - budget.tokens_left
        room = self._step_size.trim(num_tokens, num_decodes) - num_decodes
        for sequence, reserved in budget.chunk_sizes.items():
            if count := min(reserved, room):
                self._add_chunk(scheduled, sequence, count)
                room -= count
        return scheduled

    def _may_admit(self, budget: _Budget) -> bool:
        has_room = budget.tokens_left > 0 and not budget.is_short_of_pages
        return has_room and not any(
            policy.holds_up_admission(self.running) for policy in self._policies
        )

    def _reserve_for_running(self, scheduled: ScheduledBatch, budget: _Budget) -> None:
        """Making room preempts from the end of `running`, which this loop then never reaches."""
        decoding = Status.DECODING  # Looking a member up for each row would show in a profile.
        preemptions = self.counts.preemptions
        for sequence in self.running:
            if not budget.tokens_left:
                break
            if sequence.status is not decoding:
                self._reserve_chunk(sequence, budget)
                continue
            position = sequence.num_computed_tokens
            # The last token is never computed, and one past the RoPE limit restarts the sequence.
            if position + 1 >= sequence.max_length or position >= sequence.rope_limit:
                continue
            if position < sequence.reserved_until or self._reserve_next_page(scheduled, sequence):
                budget.decoding.append(sequence)
                budget.tokens_left -= 1
            else:
                budget.is_short_of_pages = True
        budget.is_short_of_pages |= self.counts.preemptions > preemptions

    def _reserve_next_page(self, scheduled: ScheduledBatch, sequence: Sequence) -> bool:
        if not self.admission.make_room(sequence, 1):
            return False
        self._send_new_pages(scheduled, sequence)
        return True

    def _send_new_pages(self, scheduled: ScheduledBatch, sequence: Sequence) -> None:
        scheduled.add_new_pages(sequence)
        sequence.reserved_until = self.cache.reserved_until(sequence)

    def _reserve_chunk(self, sequence: Sequence, budget: _Budget) -> None:
        if not self._may_share_step(sequence):
            return
        wanted = budget.limits.get(sequence, sequence.num_uncomputed_tokens)
        wanted = min(wanted, budget.tokens_left)
        for policy in self._policies:
            wanted = policy.limit_chunk(sequence, wanted)
        count = self.admission.make_room(sequence, wanted)
        budget.chunk_sizes[sequence] = count
        budget.tokens_left -= count
        budget.is_short_of_pages |= count < wanted

    def _share_prefill(self) -> dict[Sequence, int]:
        """Where several calls run, their prompts share what the decodes leave of the budget."""
        if len({sequence.caller for sequence in self.running}) < 2:
            return {}
        prefilling = self._prefilling()
        room = self._step_size.budget - (len(self.running) - len(prefilling))
        sharing = filter(self._may_share_step, prefilling)
        wanted = {sequence: sequence.num_uncomputed_tokens for sequence in sharing}
        return split_evenly(room, wanted)

    def _may_share_step(self, sequence: Sequence) -> bool:
        return not any(policy.stays_out_of_shared_step(sequence) for policy in self._policies)

    def _prefilling(self) -> list[Sequence]:
        decoding = Status.DECODING
        return [sequence for sequence in self.running if sequence.status is not decoding]

    def _add_decodes(self, scheduled: ScheduledBatch, sequences: list[Sequence]) -> None:
        scheduled.set_decodes(sequences)
        for sequence in sequences:
            sequence.num_computed_tokens += 1

    def _add_chunk(self, scheduled: ScheduledBatch, sequence: Sequence, count: int) -> None:
        token_ids = sequence.token_ids
        start = sequence.num_computed_tokens
        end = start + count
        chunk = Chunk(
            sequence.slot,
            start,
            token_ids[start:end],
            samples=end == len(token_ids),
            sparse=sequence.next_segment_length > 0,
            returns_states=sequence.needs_prompt_states,
        )
        if sequence.needs_prompt_logprobs:
            chunk.first_target = max(start + 1, sequence.params.prompt_logprobs_start)
            chunk.targets = token_ids[chunk.first_target : min(end + 1, sequence.prompt_length)]
        if chunk.samples:
            chunk.num_forks = self.admission.num_forks_at_once(sequence)
        if sequence.status is Status.ADMITTED:
            scheduled.add_new_sequence(sequence)
            scheduled.batch.page_copies += self.cache.take_page_copies(sequence)
        self._send_new_pages(scheduled, sequence)
        scheduled.add_chunk(sequence, chunk)
        sequence.num_computed_tokens = end
        sequence.status = Status.DECODING if chunk.samples else Status.PREFILLING

    def _pass_on_pending_forks(self, sequence: Sequence) -> None:
        """The first sample that has not forked runs the prompt, mostly from the prefix cache, and
        the rest fork from that one."""
        pending = sequence.pending_forks
        sequence.pending_forks = None
        while pending:
            if not (successor := pending.popleft()).is_finished:
                successor.pending_forks = pending
                self._run_next(successor)
                return

    def _run_next(self, sequence: Sequence) -> None:
        self.admission.fair_share.add_first(sequence)
