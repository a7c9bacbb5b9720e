"""Each API key is a client, with a queue and worker threads that no other key can use up."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from jaxinfer.server.errors import ApiError
from jaxinfer.server.settings import MAX_SEQUENCES

Result = TypeVar("Result")


class Ticket:
    """One request's places in a queue."""

    def __init__(self, queue: "Queue", prompts: int, samples: int) -> None:
        self._queue = queue
        self._unfinished_prompts = prompts
        self._samples = samples

    @property
    def places(self) -> int:
        """No request counts for more than half of the queue, so one alone never fills it."""
        return min(self._unfinished_prompts * self._samples, max(1, self._queue.capacity // 2))

    def finish_prompts(self, count: int = 1) -> None:
        """Gives their places back, whether or not the answer has been read."""
        before = self.places
        self._unfinished_prompts = max(0, self._unfinished_prompts - count)
        self._queue.places_taken -= before - self.places


class Queue:
    """Counts one client's samples in progress. Only the event loop uses it."""

    def __init__(self, running: int, waiting: int) -> None:
        self._running = running
        self._waiting = waiting
        self.capacity = running + waiting
        self.places_taken = 0

    @contextmanager
    def admit(self, prompts: int, samples: int) -> Iterator[Ticket]:
        if prompts * samples > (most := min(MAX_SEQUENCES, self.capacity)):
            field = "prompt" if prompts > 1 else "n"
            message = f"{prompts} prompts of {samples} samples each exceed the limit of {most}"
            message += " (max_num_seqs and max_queued_requests)" * (most < MAX_SEQUENCES)
            raise ApiError(400, f"{field}: {message}", field)
        ticket = Ticket(self, prompts, samples)
        if self.places_taken + ticket.places > self.capacity:
            message = (
                f"the queue is full: {self.places_taken} samples or more are in progress, and the "
                f"server takes {self._running} running and {self._waiting} waiting for each API key"
            )
            raise ApiError(429, message, code="queue_full")
        self.places_taken += ticket.places
        try:
            yield ticket
        finally:
            ticket.finish_prompts(prompts)


class Workers:
    """Threads for blocking work, which start when they are first needed."""

    def __init__(self, count: int) -> None:
        self._executor = ThreadPoolExecutor(count)

    async def run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._executor, work)


class Client:
    def __init__(self, name: str, queue: Queue) -> None:
        self.name = name
        self.queue = queue
        self.workers = Workers(4)
        # A schema can take seconds to compile, and should hold up only other schemas.
        self.schema_workers = Workers(2)
        # A large body needs many times its size in memory until it has become prompts.
        self.large_body_lock = asyncio.Lock()
