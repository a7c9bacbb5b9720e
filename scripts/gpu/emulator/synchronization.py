"""Barriers and groups of asynchronous operations. Nothing completes before it is waited for."""

from collections.abc import Callable

import numpy as np

from scripts.gpu.emulator.errors import KernelFault
from scripts.gpu.emulator.memory import Array


class NamedBarrier:
    """One of a block's `bar.sync` barriers. Masks have an entry for each thread of the block."""

    def __init__(self, threads: int) -> None:
        self._arrivals = 0
        self._waiting = np.zeros(threads, bool)
        self._released = np.zeros(threads, bool)

    def arrive(self, count: int, expected: int) -> None:
        self._arrivals += count
        if self._arrivals > expected:
            raise KernelFault(f"{self._arrivals} threads arrived at a barrier for {expected}")
        if self._arrivals == expected:
            self._arrivals = 0
            self._released |= self._waiting
            self._waiting[:] = False

    def sync(self, threads: Array, expected: int) -> Array:
        """Returns those of the threads that must wait, and so must call this again."""
        arriving = threads & ~(self._waiting | self._released)
        self._waiting |= arriving
        self.arrive(int(np.count_nonzero(arriving)), expected)
        self._released &= ~threads
        return threads & self._waiting


class MBarrier:
    """A barrier in shared memory, whose phase ends when its arrivals and its bytes are all in."""

    def __init__(self, arrivals: int) -> None:
        self.phase = 0
        self.copies: list[Callable[[], None]] = []  # each lands its data and reports here
        self._arrivals = arrivals
        self._missing_arrivals = arrivals
        self._missing_bytes = 0

    def arrive(self, count: int) -> None:
        """A negative count asks for more arrivals in this phase."""
        self._missing_arrivals -= count
        if self._missing_arrivals < 0:
            raise KernelFault("too many arrivals at an mbarrier: its last phase was not waited for")
        self._end_phase_if_complete()

    def expect_bytes(self, count: int) -> None:
        """A negative count reports bytes that have landed."""
        self._missing_bytes += count
        self._end_phase_if_complete()

    def has_completed(self, parity: int) -> bool:
        """Whether the phase of this parity has ended, after landing any copies that it awaits."""
        while self.phase % 2 == parity and self.copies:
            self.copies.pop(0)()
        return self.phase % 2 != parity

    def _end_phase_if_complete(self) -> None:
        if self._missing_arrivals == 0 and self._missing_bytes == 0:
            self.phase += 1
            self._missing_arrivals = self._arrivals


class AsyncGroups:
    """The operations in flight behind one kind of `commit_group` and `wait_group`.

    Each thread counts its own groups, so an operation is completed with the mask of the lanes that
    have waited for it.
    """

    def __init__(self, lanes: int) -> None:
        self._committed = np.zeros(lanes, np.int64)
        self._in_flight: list[tuple[Array, Array, Callable[[Array], None]]] = []

    def __len__(self) -> int:
        return len(self._in_flight)

    def start(self, lanes: Array, complete: Callable[[Array], None]) -> None:
        self._in_flight.append((lanes, self._committed, complete))

    def commit(self, lanes: Array) -> None:
        self._committed = self._committed + lanes

    def wait(self, lanes: Array, groups_left: int) -> None:
        """Completes all but the lanes' latest groups. With -1, also what is not committed."""
        newest = np.where(lanes, self._committed - groups_left, 0)
        remaining = []
        for started, group, complete in self._in_flight:
            due = started & (group < newest)
            if due.any():
                complete(due)
            if (left := started & ~due).any():
                remaining.append((left, group, complete))
        self._in_flight = remaining
