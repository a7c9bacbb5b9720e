"""One copy of the model as the host sees it: a scheduler, its samples, and its steps in flight."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from jax.sharding import Mesh

from jaxinfer.engine.request import Request, Sample
from jaxinfer.model.spec import ModelSpec
from jaxinfer.outputs import FinishReason
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.scheduler.batch import (
    NOT_FINITE,
    Batch,
    BatchResult,
    Chunk,
    ChunkResult,
    DraftResult,
    ScoredTokens,
)
from jaxinfer.scheduler.counts import Counts
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.scheduler import Drafting, ScheduledBatch, Scheduler
from jaxinfer.scheduler.sequence import Sequence
from pallas_kernels import Backend

# A caller's requests that have news, in order: a dict used as an ordered set.
Inbox = dict[Request, None]
# Waits for a launched step.
Launched = Callable[[], BatchResult]
# The device runs one step while the host commits the one before and schedules the next.
MAX_STEPS_IN_FLIGHT = 2


@dataclass(frozen=True)
class Layout:
    """What every replica and every host has in common."""

    spec: ModelSpec
    shapes: StepShapes
    backend: Backend
    meshes: list[Mesh]
    pages_by_window: dict[int | None, int]
    weight_bytes: int  # on each device


@dataclass(slots=True)
class _InFlight:
    scheduled: ScheduledBatch
    wait: Launched
    launched_at: float
    future: Future[BatchResult] | None = None  # if a thread waits for it


class Replica:
    def __init__(
        self, layout: Layout, clock: Callable[[], float], counts: Counts | None = None
    ) -> None:
        shapes = layout.shapes
        cache = KVCache(layout.pages_by_window, shapes.page_size, shapes.segment)
        drafting = None
        if shapes.draft_tokens:
            drafting = Drafting(shapes.draft_tokens, shapes.drafting_sequences, shapes.max_length)
        self.scheduler = Scheduler(
            cache,
            shapes.max_sequences,
            shapes.step_size,
            drafting,
            layout.spec.original_rope_length,
            counts,
        )
        self.samples: dict[Sequence, tuple[Sample, Inbox]] = {}
        self.prefill_seconds = 0.0
        self._clock, self._timed_until = clock, clock()
        self._dtype = layout.spec.dtype
        self._in_flight: deque[_InFlight] = deque()
        self._must_commit = False
        # Of several replicas, the engine waits for whichever ends its step first.
        self._waiter = None
        if len(layout.meshes) > 1:
            self._waiter = ThreadPoolExecutor(1, thread_name_prefix="wait")

    def add(self, request: Request, inbox: Inbox) -> None:
        self.samples |= {sample.sequence: (sample, inbox) for sample in request.samples}
        self.scheduler.add(request.samples[0].sequence)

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
        """Of the oldest step in flight, where there are several replicas."""
        return self._in_flight[0].future if self._in_flight else None

    def commit(self) -> None:
        """Waits for the oldest step in flight, if there is one."""
        if not self._in_flight:
            return
        step, self._must_commit = self._in_flight.popleft(), False
        scheduled, result = step.scheduled, step.wait()
        began, self._timed_until = max(step.launched_at, self._timed_until), self._clock()
        if scheduled.prefilling:
            self.prefill_seconds += self._timed_until - began
        self._commit_decodes(scheduled, result)
        if self.scheduler.drafting:
            self._commit_drafts(scheduled, result)
        chunks = zip(scheduled.batch.chunks, result.chunks, strict=True)
        rows = zip(scheduled.prefilling, scheduled.prefilling_epochs, chunks, strict=True)
        for sequence, epoch, (chunk, chunk_result) in rows:
            if epoch == sequence.epoch:
                self._commit_chunk(sequence, chunk, chunk_result, result.sampled)

    def end(self, sequence: Sequence, reason: FinishReason, error: str | None = None) -> None:
        if sequence in self.samples:
            self.samples[sequence][0].finish(reason, error=error)
            self._retire(sequence)

    def _commit_decodes(self, scheduled: ScheduledBatch, result: BatchResult) -> None:
        sampled, samples, epochs = result.sampled, self.samples, scheduled.decoding_epochs
        self.scheduler.commit_decodes(scheduled, sampled.token_ids)
        for row, sequence in enumerate(scheduled.decoding):
            if epochs[row] != sequence.epoch:
                continue
            sample, inbox = samples[sequence]
            if sampled.token_ids[row] == NOT_FINITE:
                self._fail_decode(sequence, had_drafts=bool(result.drafts))
            elif sample.add(sampled, row):
                self._retire(sequence)
            elif sample.request.reports_each_token:
                inbox[sample.request] = None

    def _fail_decode(self, sequence: Sequence, had_drafts: bool) -> None:
        if had_drafts:  # a wrong draft may be to blame, so it tries again without
            sequence.may_speculate = False
            self.scheduler.admission.preempt(sequence)
        else:
            self.end(sequence, "error", self._non_finite_message(sequence.committed + 1))

    def _commit_drafts(self, scheduled: ScheduledBatch, result: BatchResult) -> None:
        drafts = result.drafts or [DraftResult(0, [])] * len(scheduled.decoding)
        rows = zip(scheduled.decoding, scheduled.decoding_epochs, drafts, strict=True)
        for sequence, epoch, verdict in rows:
            if epoch == sequence.epoch:
                self._accept_drafts(sequence, verdict, result.sampled)

    def _accept_drafts(
        self, sequence: Sequence, result: DraftResult, sampled: ScoredTokens
    ) -> None:
        sample, _ = self.samples[sequence]
        for num_accepted, row in enumerate(result.accepted_rows, start=1):
            self.scheduler.accept(sequence, sampled.token_ids[row])
            if sample.add(sampled, row):
                # Drafts past the end of the output were neither right nor wrong.
                self.scheduler.record_drafts(sequence, num_accepted, num_accepted)
                self._retire(sequence)
                return
        self.scheduler.record_drafts(sequence, result.num_drafts, len(result.accepted_rows))

    def _commit_chunk(
        self, sequence: Sequence, chunk: Chunk, result: ChunkResult, sampled: ScoredTokens
    ) -> None:
        sample, inbox = self.samples[sequence]
        if not result.finite:
            self.end(sequence, "error", self._non_finite_message(chunk.end))
            return
        sample.request.add_prompt_scores(chunk.start + 1, result.targets)
        row = result.sampled_row
        token = None if row is None else sampled.token_ids[row]
        self.scheduler.commit_chunk(sequence, chunk, token, result.tally)
        if chunk.sparse and chunk.end == sequence.prompt_length:
            sample.request.set_tally(sequence.tally)
        if row is None:
            return
        if sample.add(sampled, row):
            self._retire(sequence)
        elif sample.request.reports_each_token:
            inbox[sample.request] = None

    def _retire(self, sequence: Sequence) -> None:
        sample, inbox = self.samples.pop(sequence)
        inbox[sample.request] = None
        self.scheduler.finish(sequence)
        # Its request lives on until the last sample ends, and a long prompt takes megabytes.
        sequence.tokens = []
        sequence.page_hashes = []

    def _non_finite_message(self, tokens: int) -> str:
        advice = "the checkpoint may hold NaN or infinite weights"
        if self._dtype == "float16":
            advice = "float16 overflows easily, so try dtype='bfloat16' or 'float32'"
        return f"the model gave non-finite logits (NaN or inf) within {tokens} tokens; {advice}"
