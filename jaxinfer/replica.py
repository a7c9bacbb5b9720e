"""One copy of the model as the host sees it: a scheduler, its samples, and its steps in flight."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from jax.sharding import Mesh

from jaxinfer.model.spec import ModelSpec
from jaxinfer.outputs import FinishReason
from jaxinfer.request import Request, Sample
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.plan import ChunkResult, Plan, Results
from jaxinfer.scheduler.scheduler import Drafting, Scheduled, Scheduler, Step
from jaxinfer.scheduler.sequence import Sequence
from pallas_kernels import Backend

# A caller's requests that have news, in order: a dict used as an ordered set.
Inbox = dict[Request, None]
# Waits for a launched step.
Launched = Callable[[], Results]


@dataclass(frozen=True)
class Layout:
    """What every replica and every host has in common."""

    spec: ModelSpec
    shapes: StepShapes
    backend: Backend
    meshes: list[Mesh]
    pages_by_window: dict[int | None, int]
    weight_bytes: int  # on each device


class Replica:
    def __init__(self, layout: Layout, clock: Callable[[], float]) -> None:
        shapes = layout.shapes
        cache = KVCache(layout.pages_by_window, shapes.page_size, shapes.segment)
        drafting = None
        if shapes.draft_tokens:
            drafting = Drafting(shapes.draft_tokens, shapes.drafting_sequences, shapes.max_length)
        self.scheduler = Scheduler(cache, shapes.max_sequences, shapes.max_tokens, drafting)
        self.samples: dict[Sequence, tuple[Sample, Inbox]] = {}
        self.prefill_seconds = 0.0
        self._clock, self._timed_until = clock, clock()
        self._dtype = layout.spec.dtype
        self._in_flight: deque[tuple[Step, Launched | None, float]] = deque([(Step(), None, 0)])

    def add(self, request: Request, inbox: Inbox) -> None:
        self.samples |= {sample.sequence: (sample, inbox) for sample in request.samples}
        self.scheduler.add(request.samples[0].sequence)

    def launch(self, on_devices: Callable[[Plan], Launched]) -> None:
        step, now = self.scheduler.plan(), self._clock()
        self._in_flight.append((step, on_devices(step.plan()) if step else None, now))

    def commit(self) -> None:
        """Waits for the older of the two steps in flight."""
        step, wait, launched = self._in_flight.popleft()
        if not wait:
            return
        results = wait()
        began, self._timed_until = max(launched, self._timed_until), self._clock()
        if not all(item.chunk.decoding for item in step.scheduled):
            self.prefill_seconds += self._timed_until - began
        for sequence, scored in self.scheduler.commit_repeats(step, results.repeats):
            sample, inbox = self.samples[sequence]
            if not scored:
                self.end(sequence, "error", self._non_finite_message(sequence.committed + 1))
            elif sample.add(scored):
                self._retire(sequence)
            elif sample.request.reports_each_token:
                inbox[sample.request] = None
        for scheduled, result in zip(step.scheduled, results.chunks, strict=True):
            if not scheduled.void:
                self._commit_chunk(scheduled, result)

    def end(self, sequence: Sequence, reason: FinishReason, error: str | None = None) -> None:
        if sequence in self.samples:
            self.samples[sequence][0].finish(reason, error=error)
            self._retire(sequence)

    def _commit_chunk(self, scheduled: Scheduled, result: ChunkResult) -> None:
        sequence, _, chunk = scheduled
        sample, inbox = self.samples[sequence]
        if not result.finite and result.drafted is not None:
            sequence.may_speculate = False  # a wrong draft may be to blame, so it tries without
            self.scheduler.preempt(sequence)
            return
        if not result.finite:
            self.end(sequence, "error", self._non_finite_message(chunk.end))
            return
        sample.request.add_prompt_scores(chunk.start + 1, result.targets)
        self.scheduler.commit(scheduled, result.drawn.token if result.drawn else None, result.tally)
        if chunk.sparse and chunk.end == sequence.prompt_length:
            sample.request.set_tally(sequence.tally)
        if result.drawn:
            sample.add(result.drawn)
            accepted = 0
            while accepted < len(result.bonus) and not sample.output.finished():
                self.scheduler.accept(sequence, result.bonus[accepted].token)
                sample.add(result.bonus[accepted])
                accepted += 1
            # Drafts past the end of the output were neither right nor wrong.
            drafted = accepted if sample.output.finished() else result.drafted or 0
            self.scheduler.record_drafts(sequence, drafted, accepted)
            if sample.output.finished():
                self._retire(sequence)
            elif sample.request.reports_each_token:
                inbox[sample.request] = None

    def _retire(self, sequence: Sequence) -> None:
        sample, inbox = self.samples.pop(sequence)
        inbox[sample.request] = None
        self.scheduler.finish(sequence)

    def _non_finite_message(self, tokens: int) -> str:
        advice = "the checkpoint may hold NaN or infinite weights"
        if self._dtype == "float16":
            advice = "float16 overflows easily, so try dtype='bfloat16' or 'float32'"
        return f"the model gave non-finite logits (NaN or inf) within {tokens} tokens; {advice}"
