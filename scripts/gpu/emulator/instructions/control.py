"""Branches, barriers and fences."""

from collections.abc import Iterator

import numpy as np

from scripts.gpu.emulator.errors import KernelFault, Unsupported
from scripts.gpu.emulator.instructions.decoder import Decoder, Decoders, do_nothing
from scripts.gpu.emulator.instructions.operands import B32, B64, PRED, uniform
from scripts.gpu.emulator.instructions.warps import take_members
from scripts.gpu.emulator.memory import Array
from scripts.gpu.emulator.synchronization import MBarrier
from scripts.gpu.emulator.threads import (
    LANES,
    Branch,
    Exit,
    Operation,
    Outcome,
    Wait,
    Warpgroup,
    Yield,
    canonical_mask,
)

_ONES = np.ones(LANES, np.uint32)


def _branch(decoder: Decoder) -> Operation:
    decoder.option("uni")
    target = decoder.kernel.labels[str(decoder.operand())]
    return lambda _, lanes: Branch(lanes, target)


def _exit(decoder: Decoder) -> Operation:
    return lambda _, lanes: Exit(lanes)


def _trap(decoder: Decoder) -> Operation:
    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        raise KernelFault("the kernel trapped")

    return run


def _named_barrier(decoder: Decoder) -> Operation:
    if decoder.option("warp"):
        take_members(decoder)
        return do_nothing
    decoder.option("cta")
    decoder.option("aligned")
    waits = decoder.require("sync", "arrive") == "sync"
    read_id = decoder.source(B32)
    read_count = decoder.source(B32) if decoder.operands else None
    decoder.converge_warps()

    def run(warpgroup: Warpgroup, lanes: Array) -> Outcome:
        block_size = warpgroup.block.config.threads
        expected = uniform(read_count(warpgroup), lanes) if read_count else block_size
        waiting = np.zeros(block_size, bool)
        for number, arriving in _by_value(read_id(warpgroup), lanes):
            barrier = warpgroup.block.named_barriers[number]
            threads = np.zeros(block_size, bool)
            threads[warpgroup.thread_ids] = arriving
            if waits:
                waiting |= barrier.sync(threads, expected)
            else:
                barrier.arrive(int(np.count_nonzero(threads)), expected)
        return Wait(waiting[warpgroup.thread_ids]) if waiting.any() else None

    return run


def _mbarrier(decoder: Decoder) -> Operation:
    action = decoder.require(
        "init", "inval", "arrive", "expect_tx", "complete_tx", "try_wait", "test_wait"
    )
    decoder.skip_ordering()
    decoder.type("b64")
    if action == "arrive":
        return _arrive(decoder)
    if action.endswith("wait"):
        return _wait(decoder, suspends=action == "try_wait")
    read_address = decoder.address(decoder.space())
    read_count = _ones if action == "inval" else decoder.source(B32)

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        for address, selected in _by_value(read_address(warpgroup), lanes):
            counts = read_count(warpgroup)
            if action == "init":
                warpgroup.memory.read(np.array([address]), 8)  # for its check of the address
                warpgroup.block.mbarriers[address] = MBarrier(uniform(counts, selected))
                continue
            barrier = warpgroup.block.mbarrier_at(address)
            if action == "inval":
                del warpgroup.block.mbarriers[address]
            else:
                total = int(counts[selected].sum())
                barrier.expect_bytes(total if action == "expect_tx" else -total)

    return run


def _arrive(decoder: Decoder) -> Operation:
    expects_bytes = decoder.option("expect_tx")
    decoder.option("noComplete")
    write_state = decoder.destination(B64)
    read_address = decoder.address(decoder.space())
    read_count = decoder.source(B32) if decoder.operands else _ones

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        phases = np.zeros(LANES, np.uint64)
        for address, selected in _by_value(read_address(warpgroup), lanes):
            barrier = warpgroup.block.mbarrier_at(address)
            phases[selected] = barrier.phase
            count = int(read_count(warpgroup)[selected].sum())
            if expects_bytes:
                barrier.expect_bytes(count)
            barrier.arrive(int(np.count_nonzero(selected)) if expects_bytes else count)
        write_state(warpgroup, lanes, phases)

    return run


def _wait(decoder: Decoder, suspends: bool) -> Operation:
    """`try_wait` never times out here, so that a wait which cannot end shows as a deadlock."""
    write = decoder.destination(PRED)
    read_address = decoder.address(decoder.space())
    read_phase = decoder.source(B32 if decoder.option("parity") else B64)
    if suspends and decoder.operands:
        decoder.source(B32)  # the time limit

    def run(warpgroup: Warpgroup, lanes: Array) -> Outcome:
        done = np.zeros(LANES, bool)
        for address, selected in _by_value(read_address(warpgroup), lanes):
            for parity, asking in _by_value(read_phase(warpgroup) & 1, selected):
                done[asking] = warpgroup.block.mbarrier_at(address).has_completed(parity)
        write(warpgroup, lanes, done)
        waiting = canonical_mask(lanes & ~done)
        if waiting is None:
            return None
        return Wait(waiting) if suspends else Yield(waiting)

    return run


def _fence(decoder: Decoder) -> Operation:
    decoder.skip_ordering()
    decoder.option("gl", "mbarrier_init")
    if decoder.option("proxy"):
        decoder.require("async")
        decoder.space()
    return do_nothing


def _set_max_registers(decoder: Decoder) -> Operation:
    decoder.require("inc", "dec")
    for modifier in ("sync", "aligned", "u32"):
        decoder.require(modifier)
    if decoder.literal() not in range(24, 257, 8):
        raise Unsupported("this count of registers")
    decoder.converge_warpgroup()
    return do_nothing


def _sleep(decoder: Decoder) -> Operation:
    decoder.source(decoder.type("u32"))
    return lambda _, lanes: Yield(lanes)


def _ones(warpgroup: Warpgroup) -> Array:
    return _ONES


def _by_value(values: Array, lanes: Array) -> Iterator[tuple[int, Array]]:
    for value in set(values[lanes].tolist()):
        yield value, lanes & (values == value)


DECODERS: Decoders = {
    "bra": _branch,
    "ret": _exit,
    "exit": _exit,
    "trap": _trap,
    "bar": _named_barrier,
    "barrier": _named_barrier,
    "mbarrier": _mbarrier,
    "fence": _fence,
    "membar": _fence,
    "setmaxnreg": _set_max_registers,
    "nanosleep": _sleep,
}
