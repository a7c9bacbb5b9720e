"""The engine's loop: schedule a step, launch it, and then commit the step before it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

from jaxinfer.checkpoint.sources import WeightSources
from jaxinfer.engine import beam_search
from jaxinfer.engine.beam_search import BeamSearchRequest
from jaxinfer.engine.layout import Layout
from jaxinfer.engine.replica import Launched, Replica
from jaxinfer.engine.request import Inbox, Request
from jaxinfer.engine.residency import Reload, Residency
from jaxinfer.outputs import RequestOutput, Stats
from jaxinfer.runner.devices import plain_jax
from jaxinfer.runner.runner import Runner, StepObserver
from jaxinfer.runner.warm_up import compile_all
from jaxinfer.scheduler.batch import Batch
from jaxinfer.scheduler.counts import Counts
from jaxinfer.scheduler.sequence import Caller
from jaxinfer.utils.errors import first_line
from jaxinfer.utils.interrupts import deferred_interrupt

# How long a step waits for busy replicas, before it returns so that an idle one can get new work.
REPLICA_WAIT_SECONDS = 0.005
# A stream is paused once other calls have taken this many steps since it was last read.
MAX_UNREAD_STEPS = 16


@dataclass(eq=False)
class _Call:
    """A call of `run` that has not ended. Its reader may have left it for good, or may be back."""

    callers: set[Caller]
    inbox: Inbox = field(default_factory=dict)
    is_suspended: bool = False  # Whether it waits at a `yield`. Only its reader sets this.
    unread_steps: int = 0


class Engine:
    """Safe to call from several threads; whoever takes a step advances everyone's requests."""

    def __init__(self, layout: Layout, runners: Mapping[int, Runner]) -> None:
        """`runners` has those replicas that use this host's devices, by number."""
        self.layout = layout
        self.runners = runners
        self._clock = partial(_seconds_without_compiling, runners)
        self.replicas = [self._make_replica() for _ in layout.meshes]
        self._lock = threading.Lock()
        self._aborted: deque[Request] = deque()
        self._calls: set[_Call] = set()
        self._needs_reset = False
        self.residency = Residency(runners)

    def run(self, requests: Sequence[Request]) -> Generator[RequestOutput, None, None]:
        """Yields deltas until every request has finished. Closing it aborts the rest."""
        return self._run(requests, self.step)

    def add(self, requests: Iterable[Request], inbox: Inbox) -> None:
        with self._exclusive(inbox, computes=True):
            for request in requests:
                least_busy = min(self.replicas, key=lambda replica: len(replica.completions))
                request.start(least_busy, inbox)

    def step(self, inbox: Inbox) -> list[RequestOutput]:
        """Returns what is new for the requests of `inbox`, after a step unless there is already."""
        with self._exclusive(inbox):
            if not inbox:
                self._pause_unread_streams()
                for number, replica in enumerate(self.replicas):
                    replica.launch(partial(self._launch, number))
                for replica in self._ready_replicas():
                    replica.commit()
            deltas = [delta for request in inbox if (delta := request.take_delta())]
            inbox.clear()
            return deltas

    def abort(self, requests: Iterable[Request]) -> None:
        # The garbage collector can close a stream in the middle of a step, so this never blocks.
        self._aborted.extend(request for request in requests if not request.is_finished)
        if self._lock.acquire(blocking=False):
            try:
                self._drop_aborted()
            finally:
                self._lock.release()

    def in_waves(self, searches: list[BeamSearchRequest]) -> Iterator[list[BeamSearchRequest]]:
        """Groups of searches, each of which is to run when the last has ended."""
        shapes = self.layout.shapes
        num_pages = min(self.layout.pages_by_pool.values())
        return beam_search.in_waves(searches, num_pages, shapes.page_size, shapes.max_sequences)

    def warm_up(self, use_tqdm: bool) -> None:
        # Compiling changes no state, so Ctrl-C can end it at once without harm to other calls.
        with self._lock, plain_jax():
            self.residency.require_ready()
            calls = (call for runner in self.runners.values() for call in runner.calls())
            compile_all(calls, use_tqdm)
        with self._exclusive(computes=True):
            for runner in self.runners.values():
                runner.warm_up()

    def forget_prefixes(self) -> None:
        with self._exclusive():
            self._forget_prefixes()

    @contextmanager
    def observed_by(self, observer: StepObserver) -> Iterator[None]:
        """Meanwhile, the observer gets the arrays of each step on this host."""
        for runner in self.runners.values():
            runner.observer = observer
        try:
            yield
        finally:
            for runner in self.runners.values():
                runner.observer = None

    def checking_input(self) -> AbstractContextManager[None]:
        """Surrounds the checks that come before a call."""
        return nullcontext()

    def leading(self) -> AbstractContextManager[None]:
        """Surrounds calls of `add` and `step`, which the other hosts do not make."""
        return nullcontext()

    def require_hosts(self) -> None:
        """Raises if one of them has gone."""

    def update_weights(self, sources: WeightSources) -> None:
        with self._while_idle():
            self._forget_prefixes()
            self.residency.replace_weights(sources)

    def sleep(self, level: int) -> None:
        with self._while_idle():
            if level:
                self._forget_prefixes()
                self._needs_reset = False  # Waking up does that.
                self.residency.sleep(keeps_weights=level == 1)

    def wake_up(self, tags: Collection[str], reload: Reload) -> None:
        with self._lock, plain_jax(), self._on_all_hosts():
            self.residency.wake_up(tags, reload)

    def agree(self, values: Mapping[str, object]) -> None:
        """Raises unless every host has come here with the same values."""

    def stats(self) -> Stats:
        with self._lock:
            self._drop_aborted()
            layout = self.layout
            schedulers = [replica.scheduler for replica in self.replicas]
            running = sum(len(each.running) + len(each.admission.paused) for each in schedulers)
            counts = [vars(scheduler.counts) for scheduler in schedulers]
            return Stats(
                attention_backend="xla" if layout.backend == "xla" else "pallas",
                matmul_backend="xla" if layout.spec.matmul_backend == "xla" else "pallas",
                devices=tuple(d.device_kind for mesh in layout.meshes for d in mesh.devices.flat),
                weight_bytes_per_device=layout.weight_bytes,
                pages_total=len(schedulers)
                * (sum(layout.pages_by_pool.values()) + layout.num_states),
                pages_in_use=sum(scheduler.cache.pages_in_use for scheduler in schedulers),
                compilations=sum(runner.compiler.compilations for runner in self.runners.values()),
                original_rope_length=layout.spec.original_rope_length,
                left_unquantized=layout.left_unquantized,
                running_sequences=running,
                waiting_sequences=sum(len(replica.completions) for replica in self.replicas)
                - running,
                **{name: sum(each[name] for each in counts) for name in counts[0]},
            )

    def _run(
        self, requests: Sequence[Request], step: Callable[[Inbox], list[RequestOutput]]
    ) -> Generator[RequestOutput, None, None]:
        call = _Call({request.caller for request in requests})
        unfinished = len(requests)
        try:
            # A new call is the likeliest sign that the reader of a stream has left it.
            for other in list(self._calls):
                other.unread_steps = MAX_UNREAD_STEPS
            self._calls.add(call)
            self.add(requests, call.inbox)
            while unfinished:
                for delta in step(call.inbox):
                    unfinished -= delta.finished
                    call.unread_steps = 0
                    call.is_suspended = True
                    yield delta
                    call.is_suspended = False
        finally:
            self._calls.discard(call)
            self.abort(requests)

    def _pause_unread_streams(self) -> None:
        """Computing for a stream that its reader has left would only hold up the other calls."""
        unread: set[Caller] = set()
        for call in list(self._calls):
            call.unread_steps += 1
            if call.is_suspended and call.unread_steps > MAX_UNREAD_STEPS:
                unread |= call.callers
        for replica in self.replicas:
            replica.scheduler.admission.set_paused(unread)

    def _make_replica(self, counts: Counts | None = None) -> Replica:
        layout = self.layout
        has_peers = len(layout.meshes) > 1
        return Replica(layout.make_scheduler(counts), layout.spec.dtype, self._clock, has_peers)

    def _launch(self, replica: int, batch: Batch) -> Launched:
        return self.runners[replica].launch(batch).wait

    def _ready_replicas(self) -> list[Replica]:
        """Those whose step has ended, so that one replica's long prefill holds up no other."""
        if len(self.replicas) == 1:
            return self.replicas
        busy = {replica.next_result: replica for replica in self.replicas if replica.next_result}
        futures.wait(busy, REPLICA_WAIT_SECONDS, futures.FIRST_COMPLETED)
        return [replica for result, replica in busy.items() if result.done()]

    @contextmanager
    def _while_idle(self) -> Iterator[None]:
        with self._lock, plain_jax():
            self._drop_aborted()
            if self._is_busy():
                raise ValueError("a request is still running; finish or close its stream first")
            with self._on_all_hosts():
                yield

    def _on_all_hosts(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _forget_prefixes(self) -> None:
        for replica in self.replicas:
            replica.scheduler.cache.forget_prefixes()

    def _is_busy(self) -> bool:
        return any(replica.completions for replica in self.replicas)

    @contextmanager
    def _exclusive(self, inbox: Inbox | None = None, computes: bool = False) -> Iterator[None]:
        """An exception in here fails the live requests but not the engine. So Ctrl-C waits for the
        end of the step, if there are requests of other calls."""
        with self._lock, plain_jax(), self._protecting_other_calls(inbox):
            if computes:
                self.residency.require_ready()
            try:
                if self._needs_reset:
                    for runner in self.runners.values():
                        runner.reset()
                    self._needs_reset = False
                self._drop_aborted()
                yield
                self._drop_aborted()
            except BaseException as error:
                self._start_afresh(f"the engine was interrupted: {first_line(error)}")
                raise

    def _protecting_other_calls(self, inbox: Inbox | None) -> AbstractContextManager[None]:
        is_alone = all(call.inbox is inbox for call in list(self._calls))
        return nullcontext() if is_alone else deferred_interrupt()

    def _drop_aborted(self) -> None:
        while self._aborted:
            for completion in self._aborted.popleft().completions:
                for replica in self.replicas:
                    replica.end(completion.sequence, "abort")

    def _start_afresh(self, message: str) -> None:
        """Trusts nothing that a half-done step may have touched."""
        self._needs_reset = True
        for index, old in enumerate(self.replicas):
            self.replicas[index] = self._make_replica(old.scheduler.counts)
            for completion in old.completions.values():
                completion.finish("error", error=message)
                completion.request.inbox[completion.request] = None


def _seconds_without_compiling(runners: Mapping[int, Runner]) -> float:
    return time.monotonic() - sum(runner.compiler.seconds for runner in runners.values())
