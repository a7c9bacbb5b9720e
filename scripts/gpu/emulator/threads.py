"""The state of a running thread block and of its warpgroups.

A warpgroup's 128 threads are the lanes of NumPy arrays, and an instruction runs for all of its
active lanes at once.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from scripts.gpu.emulator.errors import KernelFault
from scripts.gpu.emulator.host import LaunchConfig
from scripts.gpu.emulator.memory import Array, Memory, Region
from scripts.gpu.emulator.synchronization import AsyncGroups, MBarrier, NamedBarrier

LANES = 128
WARP_SIZE = 32
WARPS = LANES // WARP_SIZE
LANE = np.arange(LANES)
# The full mask is always this one object, so that the usual case costs only an `is`.
ALL = np.ones(LANES, bool)


def canonical_mask(lanes: Array) -> Array | None:
    """Returns None for an empty mask, and ALL for a full one."""
    count = np.count_nonzero(lanes)
    if count == LANES:
        return ALL
    return lanes if count else None


class Branch(NamedTuple):
    """These lanes jump to the instruction at `target`."""

    lanes: Array
    target: int


class Wait(NamedTuple):
    """These lanes must run the instruction again, once others have had their turn."""

    lanes: Array


class Yield(NamedTuple):
    """These lanes have polled in vain. They go on once others have had their turn."""

    lanes: Array


class Exit(NamedTuple):
    """These lanes have finished the kernel."""

    lanes: Array


# Active lanes that the outcome does not name go on to the next instruction.
Outcome = Branch | Wait | Yield | Exit | None
Operation = Callable[["Warpgroup", Array], Outcome]


class Block:
    """A thread block: its shared memory and its barriers."""

    def __init__(self, config: LaunchConfig, buffers: list[Region], index: tuple[int, ...]) -> None:
        self.config = config
        self.index = index
        self.memory = Memory(buffers, config.parameters, config.shared_bytes)
        self.mbarriers: dict[int, MBarrier] = {}
        self.named_barriers: dict[int, NamedBarrier] = defaultdict(
            lambda: NamedBarrier(config.threads)
        )

    def mbarrier_at(self, address: int) -> MBarrier:
        if address not in self.mbarriers:
            raise KernelFault(f"no mbarrier has been initialized at {address:#x}")
        return self.mbarriers[address]


class Warpgroup:
    """The registers and the asynchronous operations of 128 threads."""

    def __init__(self, block: Block, index: int) -> None:
        self.block = block
        self.memory = block.memory
        self.thread_ids = LANE + index * LANES
        self.alive = ALL
        # Registers share arrays, so a write replaces the array and never changes it.
        self.registers: dict[str, Array] = {}
        self.copies = AsyncGroups(LANES)
        self.bulk_stores = AsyncGroups(LANES)
        self.matmuls = AsyncGroups(LANES)


def _special_registers() -> dict[str, Callable[[Warpgroup], Array | int]]:
    def along(axis: int, name: str) -> dict[str, Callable[[Warpgroup], Array | int]]:
        return {
            f"%tid.{name}": lambda warpgroup: 0 if axis else warpgroup.thread_ids,
            f"%ntid.{name}": lambda warpgroup: 1 if axis else warpgroup.block.config.threads,
            f"%ctaid.{name}": lambda warpgroup: warpgroup.block.index[axis],
            f"%nctaid.{name}": lambda warpgroup: warpgroup.block.config.grid[axis],
        }

    return {
        **along(0, "x"),
        **along(1, "y"),
        **along(2, "z"),
        "%laneid": lambda _: LANE % WARP_SIZE,
        "%warpid": lambda warpgroup: warpgroup.thread_ids // WARP_SIZE,
    }


SPECIAL_REGISTERS = _special_registers()
