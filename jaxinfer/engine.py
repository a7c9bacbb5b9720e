"""The loop: plan a step, launch it, then commit the step before it."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from jaxinfer.outputs import FinishReason, RequestOutput, Stats
from jaxinfer.request import Request, Sample
from jaxinfer.runner.runner import LaunchedStep, Runner
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.plan import ChunkResult
from jaxinfer.scheduler.scheduler import Scheduled, Scheduler
from jaxinfer.scheduler.sequence import Sequence
from jaxinfer.validation import first_line

# A caller's requests that have news, in order: a dict used as an ordered set.
Inbox = dict[Request, None]


class Replica:
    """One copy of the model, with its own scheduler, and the step that it has in flight."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        cache = KVCache(runner.pages_by_window, runner.shapes.page_size)
        self.scheduler = Scheduler(cache, runner.shapes.max_sequences, runner.shapes.max_tokens)
        self.samples: dict[Sequence, tuple[Sample, Inbox]] = {}
        self._in_flight: deque[tuple[list[Scheduled], LaunchedStep | None]] = deque([([], None)])

    def add(self, request: Request, inbox: Inbox) -> None:
        self.samples |= {sample.sequence: (sample, inbox) for sample in request.samples}
        self.scheduler.add(request.samples[0].sequence)

    def launch(self) -> None:
        plan = self.scheduler.plan()
        launched = self.runner.launch([scheduled.chunk for scheduled in plan]) if plan else None
        self._in_flight.append((plan, launched))

    def commit(self) -> None:
        """Waits for the older of the two steps in flight."""
        plan, launched = self._in_flight.popleft()
        for scheduled, result in zip(plan, launched.wait() if launched else (), strict=True):
            if not scheduled.void:
                self._commit_chunk(scheduled, result)

    def end(self, sequence: Sequence, reason: FinishReason, error: str | None = None) -> None:
        if sequence in self.samples:
            self.samples[sequence][0].finish(reason, error=error)
            self._retire(sequence)

    def _commit_chunk(self, scheduled: Scheduled, result: ChunkResult) -> None:
        sequence, _, chunk = scheduled
        sample, inbox = self.samples[sequence]
        if not result.finite:
            self.end(sequence, "error", self._non_finite_message(chunk.end))
            return
        sample.request.add_prompt_scores(chunk.start + 1, result.targets)
        self.scheduler.commit(scheduled, result.drawn.token if result.drawn else None)
        if result.drawn:
            sample.add(result.drawn)
            inbox[sample.request] = None
            if sample.output.finished():
                self._retire(sequence)

    def _retire(self, sequence: Sequence) -> None:
        sample, inbox = self.samples.pop(sequence)
        inbox[sample.request] = None
        self.scheduler.finish(sequence)

    def _non_finite_message(self, tokens: int) -> str:
        advice = "the checkpoint may hold NaN or infinite weights"
        if self.runner.spec.dtype == "float16":
            advice = "float16 overflows easily, so try dtype='bfloat16' or 'float32'"
        return f"the model gave non-finite logits (NaN or inf) within {tokens} tokens; {advice}"


class Engine:
    """Safe to call from several threads; whoever calls `step` advances everyone's requests."""

    def __init__(self, runners: list[Runner]) -> None:
        self.replicas = [Replica(runner) for runner in runners]
        self._lock = threading.Lock()
        self._aborted: deque[Request] = deque()
        self._needs_reset = False

    def add(self, requests: Iterable[Request], inbox: Inbox) -> None:
        with self.exclusive():
            for request in requests:
                min(self.replicas, key=lambda replica: len(replica.samples)).add(request, inbox)

    def step(self, inbox: Inbox) -> list[RequestOutput]:
        """Returns what is new for the requests of `inbox`, after a step unless there is already."""
        with self.exclusive():
            if not inbox:
                for replica in self.replicas:
                    replica.launch()
                for replica in self.replicas:
                    replica.commit()
            deltas = [request.take_delta() for request in inbox]
            inbox.clear()
            return deltas

    def abort(self, requests: Iterable[Request]) -> None:
        # The garbage collector can close a stream in the middle of a step, so this never blocks.
        self._aborted.extend(request for request in requests if request.unfinished)
        if self._lock.acquire(blocking=False):
            try:
                self._drop_aborted()
            finally:
                self._lock.release()

    def warm_up(self) -> None:
        with self.exclusive():
            for replica in self.replicas:
                replica.runner.warm_up()

    def stats(self) -> Stats:
        with self._lock:
            self._drop_aborted()
            runners = [replica.runner for replica in self.replicas]
            schedulers = [replica.scheduler for replica in self.replicas]
            return Stats(
                attention_backend="xla" if runners[0].backend == "xla" else "pallas",
                devices=tuple(kind for runner in runners for kind in runner.device_kinds),
                weight_bytes_per_device=runners[0].weight_bytes_per_device,
                pages_total=sum(sum(runner.pages_by_window.values()) for runner in runners),
                pages_in_use=sum(scheduler.cache.pages_in_use for scheduler in schedulers),
                computed_tokens=sum(scheduler.computed_tokens for scheduler in schedulers),
                preemptions=sum(scheduler.preemptions for scheduler in schedulers),
                compilations=sum(runner.compiler.compilations for runner in runners),
            )

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """An exception in here, Ctrl-C included, fails the live requests but not the engine."""
        with self._lock:
            try:
                if self._needs_reset:
                    for replica in self.replicas:
                        replica.runner.reset()
                    self._needs_reset = False
                self._drop_aborted()
                yield
                self._drop_aborted()
            except BaseException as error:
                self._start_afresh(f"the engine was interrupted: {first_line(error)}")
                raise

    def _drop_aborted(self) -> None:
        while self._aborted:
            for sample in self._aborted.popleft().samples:
                for replica in self.replicas:
                    replica.end(sample.sequence, "abort")

    def _start_afresh(self, message: str) -> None:
        """Trusts nothing that a half-done step may have touched."""
        self._needs_reset = True
        for index, old in enumerate(self.replicas):
            self.replicas[index] = new = Replica(old.runner)
            new.scheduler.preemptions = old.scheduler.preemptions
            new.scheduler.computed_tokens = old.scheduler.computed_tokens
            for sample, inbox in old.samples.values():
                if not sample.output.finished():
                    sample.finish("error", error=message)
                inbox[sample.request] = None
