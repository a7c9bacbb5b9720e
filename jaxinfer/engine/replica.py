"""One copy of the model as the host sees it: a scheduler, and its steps in flight.

It launches what the scheduler picks, and hands each sampled token to the scheduler and then to the
sample or beam that it belongs to.
"""

import collections.abc
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from jaxinfer.engine.request import Completion
from jaxinfer.outputs import FinishReason
from jaxinfer.scheduler.batch import (
    NOT_FINITE,
    Batch,
    BatchResult,
    Chunk,
    ChunkResult,
    ScoredTokens,
)
from jaxinfer.scheduler.scheduled_batch import ScheduledBatch
from jaxinfer.scheduler.scheduler import Scheduler
from jaxinfer.scheduler.sequence import Sequence

# It waits for a launched step.
Launched = Callable[[], BatchResult]
# The device runs one step while the host commits the one before and schedules the next.
MAX_STEPS_IN_FLIGHT = 2


@dataclass(slots=True)
class _InFlight:
    scheduled: ScheduledBatch
    wait: Launched
    launched_at: float
    future: Future[BatchResult] | None = None  # It is set if a thread waits for the step.


class Replica:
    def __init__(
        self, scheduler: Scheduler, dtype: str, clock: Callable[[], float], has_peers: bool
    ) -> None:
        self.scheduler = scheduler
        self.completions: dict[Sequence, Completion] = {}  # Those that have not ended.
        self._clock = clock
        self._timed_until = clock()
        self._follows_a_prompts_cut = False
        self._dtype = dtype
        self._in_flight: deque[_InFlight] = deque()
        self._must_commit = False
        # Of several replicas, the engine waits for whichever ends its step first.
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="wait") if has_peers else None

    def add(self, completions: collections.abc.Sequence[Completion]) -> None:
        """The first one's sequence is queued, and the others are its pending forks."""
        self.completions |= {completion.sequence: completion for completion in completions}
        self.scheduler.add(completions[0].sequence)

    def fork(self, parent: Sequence, child: Completion, token: int) -> None:
        self.completions[child.sequence] = child
        self.scheduler.fork(parent, child.sequence, token)

    def suspend(self, sequence: Sequence) -> None:
        """Frees the sequence's slot. It keeps its pages for its forks until it is retired."""
        self.scheduler.admission.suspend(sequence)

    def launch(self, on_devices: Callable[[Batch], Launched]) -> None:
        """Launches all that it can. Until the next commit, further calls do nothing, so that the
        batches do not depend on how fast the other replicas are."""
        if self._must_commit:
            return
        while len(self._in_flight) < MAX_STEPS_IN_FLIGHT:
            if not (scheduled := self.scheduler.schedule()):
                break
            now = self._clock()
            step = _InFlight(scheduled, on_devices(scheduled.batch), now)
            if self._waiter:
                step.future = self._waiter.submit(step.wait)
                step.wait = step.future.result
            self._in_flight.append(step)
        self._must_commit = bool(self._in_flight)

    @property
    def next_result(self) -> Future[BatchResult] | None:
        """The result of the oldest step in flight, where there are several replicas."""
        return self._in_flight[0].future if self._in_flight else None

    def commit(self) -> None:
        """Waits for the oldest step in flight, if there is one, and takes in its tokens."""
        if not self._in_flight:
            return
        step = self._in_flight.popleft()
        self._must_commit = False
        scheduled = step.scheduled
        result = step.wait()
        began = max(step.launched_at, self._timed_until)
        self._timed_until = self._clock()
        counts = self.scheduler.counts
        generated_before = counts.generated_tokens

        self._commit_decodes(scheduled, result)
        if speculation := self.scheduler.speculation:
            for sequence, row in speculation.commit_drafts(scheduled, result):
                self._deliver(sequence, result.sampled, row)
        for number, chunk in enumerate(scheduled.batch.chunks):
            if not scheduled.is_stale_chunk(number):
                sequence = scheduled.prefilling[number]
                self._commit_chunk(sequence, chunk, result.chunks[number], result.sampled)

        if scheduled.prefilling or self._follows_a_prompts_cut:
            counts.prefill_seconds += self._timed_until - began
        else:
            counts.decode_seconds += self._timed_until - began
            counts.decoded_tokens += counts.generated_tokens - generated_before
        # A cut runs after its step's tokens are sent, so the next step waits for it.
        self._follows_a_prompts_cut = bool(scheduled.prefilling and scheduled.batch.cuts)

    def end(self, sequence: Sequence, reason: FinishReason, error: str | None = None) -> None:
        """Ends a sequence that did not stop by itself, if it is one of this replica's."""
        if not (completion := self.completions.get(sequence)):
            return
        completion.finish(reason, error=error)
        self.retire(sequence)
        if completion.request.is_finished:  # A search ends with the first beam that fails.
            for other in completion.request.completions:
                if other.sequence in self.completions:
                    self.retire(other.sequence)

    def retire(self, sequence: Sequence) -> None:
        """Frees the slot and the pages of a sequence whose completion needs nothing more."""
        request = self.completions.pop(sequence).request
        request.inbox[request] = None
        self.scheduler.finish(sequence)

    def _commit_decodes(self, scheduled: ScheduledBatch, result: BatchResult) -> None:
        sampled = result.sampled
        epochs = scheduled.decoding_epochs
        self.scheduler.commit_decodes(scheduled, sampled.token_ids)
        for row, sequence in enumerate(scheduled.decoding):
            if epochs[row] != sequence.epoch:  # The row is stale.
                continue
            if row in sampled.errors:
                self.end(sequence, "error", sampled.errors[row])
            elif sampled.token_ids[row] == NOT_FINITE:
                self._fail_decode(sequence, had_drafts=bool(result.drafts))
            else:
                self._deliver(sequence, sampled, row)

    def _fail_decode(self, sequence: Sequence, had_drafts: bool) -> None:
        if had_drafts and self.scheduler.speculation:
            # A wrong draft may be to blame, so the sequence tries again without.
            self.scheduler.speculation.disable_for(sequence)
            self.scheduler.admission.preempt(sequence)
        else:
            self.end(sequence, "error", self._not_finite(sequence.num_committed_tokens + 1))

    def _commit_chunk(
        self, sequence: Sequence, chunk: Chunk, result: ChunkResult, sampled: ScoredTokens
    ) -> None:
        if not result.finite:
            # The samples that would have forked from it have the same prompt.
            error = next(filter(None, map(sampled.errors.get, result.sampled_rows)), None)
            for failed in [*(sequence.pending_forks or ()), sequence]:
                self.end(failed, "error", error or self._not_finite(chunk.end))
            return
        request = self.completions[sequence].request
        request.record_prompt_logprobs(chunk.first_target, result.targets)
        if result.states is not None:
            request.record_prompt_states(chunk.start, result.states)
        token_ids = [sampled.token_ids[row] for row in result.sampled_rows]
        extended = self.scheduler.commit_chunk(sequence, chunk, token_ids)
        if result.sparse_stats:
            total = self.scheduler.sparse.commit_segment(sequence, chunk, result.sparse_stats)
            if total:
                request.record_sparse_stats(total)
        for receiver, row in zip(extended, result.sampled_rows, strict=True):
            if not receiver.is_finished:
                self._deliver(receiver, sampled, row)

    def _deliver(self, sequence: Sequence, sampled: ScoredTokens, row: int) -> None:
        completion = self.completions[sequence]
        request = completion.request
        if completion.add(sampled, row):
            self.retire(sequence)
        elif request.reports_each_token:
            request.inbox[request] = None

    def _not_finite(self, num_tokens: int) -> str:
        advice = "the checkpoint may hold NaN or infinite weights"
        if self._dtype == "float16":
            advice = "float16 overflows easily, so try dtype='bfloat16' or 'float32'"
        problem = f"the model gave non-finite logits (NaN or inf) within {num_tokens} tokens"
        return f"{problem}; {advice}"
