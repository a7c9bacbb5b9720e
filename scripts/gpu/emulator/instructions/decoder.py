"""Decoding one instruction. A modifier or an operand that no decoder consumes is an error."""

from collections.abc import Callable

import numpy as np

from scripts.gpu.emulator.errors import Unsupported
from scripts.gpu.emulator.instructions.operands import (
    B32,
    B64,
    PRED,
    TYPES,
    Reader,
    Type,
    Writer,
    reader,
    writer,
)
from scripts.gpu.emulator.memory import PARAMETERS, SHARED_WINDOW, Array
from scripts.gpu.emulator.ptx import Address, Instruction, Kernel, Operand, Register
from scripts.gpu.emulator.threads import (
    ALL,
    LANE,
    WARP_SIZE,
    WARPS,
    Operation,
    Outcome,
    Wait,
    Warpgroup,
    canonical_mask,
)

# What turns an address in each state space into a generic one.
SPACE_BASES = {
    "global": 0,
    "shared": SHARED_WINDOW,
    "shared::cta": SHARED_WINDOW,
    "shared::cluster": SHARED_WINDOW,  # Every cluster here is one block.
    "param": PARAMETERS,
    "param::entry": PARAMETERS,
}
# Threads take turns on one memory, so every access is already as ordered as these ask.
_ORDERINGS = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc")
_SCOPES = ("cta", "cluster", "gpu", "sys")

Decoders = dict[str, Callable[["Decoder"], Operation]]


class Decoder:
    """Consumes an instruction's modifiers by name, and its operands from left to right."""

    def __init__(self, instruction: Instruction, kernel: Kernel) -> None:
        self.opcode = instruction.opcode
        self.kernel = kernel
        self.modifiers = list(instruction.modifiers)
        self.operands = list(instruction.operands)
        self._guard = instruction.guard
        self._has_converged: Callable[[Warpgroup, Array], bool] | None = None

    def option(self, *choices: str) -> str | None:
        """Consume the first modifier that is one of the choices, if there is one."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def require(self, *choices: str) -> str:
        if modifier := self.option(*choices):
            return modifier
        raise Unsupported(f"{self.opcode} with .{'.'.join(self.modifiers)}")

    def type(self, *choices: str) -> Type:
        return TYPES[self.require(*choices or TYPES)]

    def space(self) -> int:
        """Consume the state space, and return its base. Without one, addresses are generic."""
        return SPACE_BASES[self.option(*SPACE_BASES) or "global"]

    def skip_ordering(self) -> None:
        self.option(*_ORDERINGS)
        self.option(*_SCOPES)

    def operand(self) -> Operand:
        if not self.operands:
            raise Unsupported(f"{self.opcode} with so few operands")
        return self.operands.pop(0)

    def vector(self) -> list[Operand]:
        operand = self.operand()
        return operand if isinstance(operand, list) else [operand]

    def literal(self) -> int:
        operand = self.operand()
        if isinstance(operand, Register):
            raise Unsupported("a register in the place of a constant")
        return int(str(operand), 0)

    def source(self, ptx_type: Type) -> Reader:
        return reader(self.operand(), ptx_type, self.kernel)

    def sources(self, ptx_type: Type) -> list[Reader]:
        return [reader(operand, ptx_type, self.kernel) for operand in self.vector()]

    def destination(self, ptx_type: Type) -> Writer:
        return writer(self.operand(), ptx_type)

    def destinations(self, ptx_type: Type) -> list[Writer]:
        return [writer(operand, ptx_type) for operand in self.vector()]

    def address(self, space: int) -> Reader:
        """Consume an address. The returned closure gives int64 addresses, with `space` added."""
        address = self.operand()
        if not isinstance(address, Address):
            raise Unsupported("an address without brackets")
        if address.coordinates:
            self.operands.insert(0, address.coordinates)
        is_short = isinstance(address.base, Register) and address.base.bits == 32
        read_base = reader(address.base, B32 if is_short else B64, self.kernel)
        offset = address.offset
        if is_short:
            return lambda warpgroup: (
                ((read_base(warpgroup).astype(np.int64) + offset) % 2**32) + space
            )
        return lambda warpgroup: read_base(warpgroup).view(np.int64) + (offset + space)

    def elementwise(
        self, function: Callable[..., Array], result: Type, *source_types: Type
    ) -> Operation:
        """Decode an instruction of the form `destination, sources...` that applies `function`."""
        write = self.destination(result)
        readers = [self.source(ptx_type) for ptx_type in source_types]
        # Most instructions that run are these, so the usual counts avoid building a list.
        match readers:
            case [a]:
                return lambda warpgroup, lanes: write(warpgroup, lanes, function(a(warpgroup)))
            case [a, b]:
                return lambda warpgroup, lanes: write(
                    warpgroup, lanes, function(a(warpgroup), b(warpgroup))
                )
        return lambda warpgroup, lanes: write(
            warpgroup, lanes, function(*[r(warpgroup) for r in readers])
        )

    def converge_warps(self, members: Reader | None = None) -> None:
        """Make the instruction wait for the rest of each warp, or for the members of a mask."""

        def has_converged(warpgroup: Warpgroup, lanes: Array) -> bool:
            absent = warp_bits(warpgroup.alive & ~lanes)
            return not (absent & members(warpgroup) if members else absent)[lanes].any()

        self._has_converged = has_converged

    def converge_warpgroup(self) -> None:
        self._has_converged = lambda _, lanes: lanes is ALL

    def finish(self, operation: Operation) -> Operation:
        """Check that nothing is left over, and add the instruction's guard and convergence."""
        if self.modifiers:
            raise Unsupported(f"the modifier .{self.modifiers[0]}")
        if self.operands:
            raise Unsupported(f"{self.opcode} with so many operands")
        if self._guard:
            operation = _guarded(operation, reader(self._guard, PRED, self.kernel))
        if self._has_converged:
            operation = _converging(operation, self._has_converged)
        return operation


def warp_bits(lanes: Array) -> Array:
    """For each lane, its warp's part of the mask as 32 bits."""
    words = np.packbits(lanes.reshape(WARPS, WARP_SIZE), axis=1, bitorder="little").view(np.uint32)
    return words[LANE // WARP_SIZE, 0]


def do_nothing(warpgroup: Warpgroup, lanes: Array) -> None:
    pass


def _guarded(operation: Operation, read_guard: Reader) -> Operation:
    def run(warpgroup: Warpgroup, lanes: Array) -> Outcome:
        active = canonical_mask(lanes & read_guard(warpgroup))
        return None if active is None else operation(warpgroup, active)

    return run


def _converging(
    operation: Operation, has_converged: Callable[[Warpgroup, Array], bool]
) -> Operation:
    def run(warpgroup: Warpgroup, lanes: Array) -> Outcome:
        if lanes is ALL or has_converged(warpgroup, lanes):
            return operation(warpgroup, lanes)
        return Wait(lanes)

    return run
