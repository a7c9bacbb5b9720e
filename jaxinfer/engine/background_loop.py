"""Runs an engine on one thread, for callers on event loops."""

import asyncio
import itertools
import logging
import queue
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from functools import partial

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.request import Inbox, Request
from jaxinfer.outputs import RequestOutput, merge
from jaxinfer.utils.errors import first_line

logger = logging.getLogger(__name__)

IDLE_SECONDS = 1.0  # An idle engine looks at the other hosts so often.

# It is called on the event loop as each prompt finishes, even while nobody reads the output.
OnFinish = Callable[[], None]


class EngineEnded(RuntimeError):
    pass


class _Call:
    """What a caller has not read yet. It is merged, so a slow reader costs only its output."""

    def __init__(self, on_finish: OnFinish | None) -> None:
        self.events = asyncio.get_running_loop()
        self.on_finish = on_finish
        self.unread: dict[int, RequestOutput] = {}
        self.has_unread = asyncio.Event()


class BackgroundLoop:
    """The two threads talk through queues, and the event loop also reads `stats` and `ended`."""

    def __init__(self, engine: Engine, make_probe: Callable[[], Request]) -> None:
        self.stats = engine.stats()  # They are the last step's, so reading never waits.
        self.ended: str | None = None  # Why the loop has ended, if it has.
        self._engine = engine
        self._make_probe = make_probe
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._inbox: Inbox = {}
        self._callers: dict[str, tuple[_Call, int]] = {}  # Each request's call and position.
        self._ids = itertools.count()

    async def stream(
        self, requests: Sequence[Request], on_finish: OnFinish | None = None
    ) -> AsyncGenerator[list[RequestOutput], None]:
        """Yields what is new, with positions as ids. Closing it aborts what is unfinished."""
        call = _Call(on_finish)
        unfinished = len(requests)
        for position, request in enumerate(requests):
            request.id = str(next(self._ids))
            self._callers[request.id] = call, position
        self._orders.put(partial(self._engine.add, requests, self._inbox))
        try:
            while unfinished:
                if self.ended and not call.unread:
                    raise EngineEnded(self.ended)
                await call.has_unread.wait()
                call.has_unread.clear()
                deltas = list(call.unread.values())
                call.unread = {}
                unfinished -= sum(delta.finished for delta in deltas)
                if deltas:
                    yield deltas
        finally:
            for request in requests:
                del self._callers[request.id]
            if unfinished:
                self.abort(requests)

    def abort(self, requests: Sequence[Request]) -> None:
        """A stream of these requests that is still read gets their last deltas."""
        self._orders.put(partial(self._engine.abort, requests))

    def run(self) -> None:
        """Blocks until `stop`. A failed step costs its requests, and is fatal only if it recurs."""
        reason = "the engine has shut down"
        try:
            self.stats = self._engine.stats()
            with self._engine.leading():
                while self._take_orders():
                    try:
                        self._step()
                    except Exception:
                        logger.exception("a step failed")
                        self._probe()
        except BaseException as error:
            reason = f"the engine has died: {first_line(error)}"
            raise
        finally:
            self.ended = reason
            for call, _ in self._callers.copy().values():
                _call_soon(call.events, call.has_unread.set)

    def stop(self) -> None:
        self._orders.put(None)

    def _take_orders(self) -> bool:
        """Waits for one if there is nothing else to do."""
        while not self._has_work() or not self._orders.empty():
            try:
                order = self._orders.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                self._engine.require_hosts()
                continue
            if order is None:
                return False
            order()
        return True

    def _has_work(self) -> bool:
        return bool(self._inbox) or any(replica.completions for replica in self._engine.replicas)

    def _step(self) -> None:
        deltas = self._engine.step(self._inbox)
        self.stats = self._engine.stats()
        by_event_loop = defaultdict(list)
        for delta in deltas:
            if caller := self._callers.get(delta.request_id):
                by_event_loop[caller[0].events].append(delta)
        for events, its_deltas in by_event_loop.items():
            _call_soon(events, partial(self._deliver, its_deltas))

    def _probe(self) -> None:
        """Raises unless the engine can still sample a token."""
        self._engine.require_hosts()
        inbox: Inbox = {}
        self._engine.add([self._make_probe()], inbox)
        while not self._engine.step(inbox):
            pass

    def _deliver(self, deltas: list[RequestOutput]) -> None:
        for delta in deltas:
            if caller := self._callers.get(delta.request_id):
                call, position = caller
                delta.request_id = str(position)
                call.unread[position] = merge(call.unread.get(position), delta)
                call.has_unread.set()
                if delta.finished and call.on_finish:
                    call.on_finish()


def _call_soon(events: asyncio.AbstractEventLoop, action: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # The event loop has closed.
        events.call_soon_threadsafe(action)
