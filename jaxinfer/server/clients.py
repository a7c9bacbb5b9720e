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
    """One request's slots in an `AdmissionQueue`: one for each of its unfinished samples."""

    def __init__(self, queue: "AdmissionQueue", num_prompts: int, num_samples: int) -> None:
        self._queue = queue
        self._unfinished_prompts = num_prompts
        self._num_samples = num_samples

    @property
    def slots(self) -> int:
        """No request counts for more than half of the queue, so one alone never fills it."""
        return min(self._unfinished_prompts * self._num_samples, max(1, self._queue.capacity // 2))

    def finish_prompts(self, count: int = 1) -> None:
        """Free the slots of `count` prompts, whether or not the client has read the answer."""
        before = self.slots
        self._unfinished_prompts = max(0, self._unfinished_prompts - count)
        self._queue.slots_taken -= before - self.slots


class AdmissionQueue:
    """Counts one client's samples in progress. Only the event loop uses it."""

    def __init__(self, max_running: int, max_waiting: int) -> None:
        self._max_running = max_running
        self._max_waiting = max_waiting
        self.capacity = max_running + max_waiting
        self.slots_taken = 0

    @contextmanager
    def admit(self, num_prompts: int, num_samples: int) -> Iterator[Ticket]:
        """Hold a request's slots while the block runs. Raise a 429 if there are too few."""
        limit = min(MAX_SEQUENCES, self.capacity)
        if num_prompts * num_samples > limit:
            field = "prompt" if num_prompts > 1 else "n"
            samples = f"{num_prompts} prompts of {num_samples} samples each"
            message = f"{samples} exceed the limit of {limit}"
            if limit < MAX_SEQUENCES:
                message += " (max_num_seqs and max_queued_requests)"
            raise ApiError(400, f"{field}: {message}", field)
        ticket = Ticket(self, num_prompts, num_samples)
        if self.slots_taken + ticket.slots > self.capacity:
            message = (
                f"the queue is full: {self.slots_taken} samples or more are in progress, and the "
                f"server takes {self._max_running} running and {self._max_waiting} waiting for "
                "each API key"
            )
            raise ApiError(429, message, code="queue_full")
        self.slots_taken += ticket.slots
        try:
            yield ticket
        finally:
            ticket.finish_prompts(num_prompts)


class Workers:
    """Threads for blocking work, which start when they are first needed."""

    def __init__(self, count: int) -> None:
        self._executor = ThreadPoolExecutor(count)

    async def run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._executor, work)


class Client:
    """The queue and the threads of one API key."""

    def __init__(self, name: str, queue: AdmissionQueue) -> None:
        self.name = name
        self.queue = queue
        self.workers = Workers(4)
        # A schema can take seconds to compile, and should hold up only other schemas.
        self.schema_workers = Workers(2)
        # A large body needs many times its size in memory until it has become prompts.
        self.large_body_lock = asyncio.Lock()
