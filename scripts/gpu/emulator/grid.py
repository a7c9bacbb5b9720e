"""Runs a kernel's grid: a block at a time, and in it each warpgroup until it has to wait."""

import itertools
import random

import numpy as np

from scripts.gpu.emulator.errors import EmulationError, KernelFault
from scripts.gpu.emulator.host import LaunchConfig
from scripts.gpu.emulator.instructions import decode
from scripts.gpu.emulator.memory import Array, Region
from scripts.gpu.emulator.ptx import Kernel
from scripts.gpu.emulator.threads import (
    ALL,
    LANES,
    Block,
    Branch,
    Exit,
    Outcome,
    Wait,
    Warpgroup,
    Yield,
    canonical_mask,
)

# A warpgroup that branches or waits this often is taken to be in an endless loop.
MAX_JUMPS = 200_000


class Program:
    """A kernel whose instructions have each been decoded into a closure."""

    def __init__(self, kernel: Kernel, config: LaunchConfig) -> None:
        self.kernel = kernel
        self.config = config
        self.operations = [decode(instruction, kernel) for instruction in kernel.instructions]

    def run(self, buffers: list[Region]) -> None:
        indices = list(itertools.product(*map(range, self.config.grid)))
        # A GPU promises no order of blocks, so a kernel must not get the natural one.
        random.Random(0).shuffle(indices)
        with np.errstate(all="ignore"):
            for index in indices:
                try:
                    self._run_block(Block(self.config, buffers, index))
                except EmulationError as error:
                    raise type(error)(f"{error}, in block {index}") from None

    def _run_block(self, block: Block) -> None:
        warpgroups = [Warpgroup(block, index) for index in range(self.config.threads // LANES)]
        schedulers = [_Scheduler(self, warpgroup) for warpgroup in warpgroups]
        while running := [scheduler for scheduler in schedulers if scheduler.paused]:
            progress = [scheduler.take_turn() for scheduler in running]
            if not any(progress):
                waits = {str(self.kernel.instructions[pc]) for s in running for pc in s.paused}
                raise KernelFault(f"deadlock: every thread waits, at {' and '.join(sorted(waits))}")
        in_flight = {
            "a copy that signals an mbarrier": any(b.copies for b in block.mbarriers.values()),
            "a cp.async": any(warpgroup.copies for warpgroup in warpgroups),
            "a bulk store": any(warpgroup.bulk_stores for warpgroup in warpgroups),
            "a wgmma": any(warpgroup.matmuls for warpgroup in warpgroups),
        }
        for operation, found in in_flight.items():
            if found:
                raise KernelFault(f"{operation} was never waited for")


class _Scheduler:
    """Runs one warpgroup's lanes, which are kept as a mask for each program counter.

    The lanes that are furthest behind run first, and merge with any that they catch up with.
    """

    def __init__(self, program: Program, warpgroup: Warpgroup) -> None:
        self.program = program
        self.group = warpgroup
        self.ready: dict[int, Array] = {}
        self.paused: dict[int, Array] = {0: ALL}
        self.jumps = 0

    def take_turn(self) -> bool:
        """Runs until every lane waits or has exited, and returns whether any lane advanced."""
        self.ready = self.paused
        self.paused = {}
        advanced = False
        while self.ready:
            start = min(self.ready)
            if start in self.paused:
                _add(self.ready, start, self.paused.pop(start))
            lanes = self.ready.pop(start)
            pc, outcome = self._run_straight(start, lanes)
            self._follow(pc, lanes, outcome)
            stuck = pc == start and isinstance(outcome, Wait) and (outcome.lanes == lanes).all()
            advanced |= not stuck
        return advanced

    def _run_straight(self, start: int, lanes: Array) -> tuple[int, Outcome]:
        """Stops after an instruction with an outcome, or before one where other lanes are."""
        operations = self.program.operations
        warpgroup = self.group
        others = [pc for pc in (*self.ready, *self.paused) if pc > start]
        if start == len(operations):
            raise KernelFault("threads ran past the last instruction")
        try:
            for pc in range(start, min(others, default=len(operations))):
                if (outcome := operations[pc](warpgroup, lanes)) is not None:
                    break
            self.jumps += 1
            if self.jumps > MAX_JUMPS:
                raise KernelFault(f"an endless loop: {MAX_JUMPS} branches and waits")
        except EmulationError as error:
            raise type(error)(f"{error}, at {self.program.kernel.instructions[pc]}") from None
        return pc, outcome

    def _follow(self, pc: int, lanes: Array, outcome: Outcome) -> None:
        _add(self.ready, pc + 1, lanes if outcome is None else lanes & ~outcome.lanes)
        match outcome:
            case Branch(taken, target):
                _add(self.ready, target, taken)
            case Wait(waiting):
                _add(self.paused, pc, waiting)
            case Yield(polling):
                _add(self.paused, pc + 1, polling)
            case Exit(ended):
                self.group.alive = self.group.alive & ~ended


def _add(paths: dict[int, Array], pc: int, lanes: Array) -> None:
    merged = canonical_mask(paths[pc] | lanes if pc in paths else lanes)
    if merged is not None:
        paths[pc] = merged
