"""Plain loads and stores, and atomics."""

import numpy as np

from scripts.gpu.emulator.errors import Unsupported
from scripts.gpu.emulator.instructions.arithmetic import LOGIC, Function
from scripts.gpu.emulator.instructions.decoder import Decoder, Decoders, do_nothing
from scripts.gpu.emulator.instructions.operands import Type
from scripts.gpu.emulator.memory import Array
from scripts.gpu.emulator.threads import LANES, Operation, Warpgroup

_CACHE_HINTS = (
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"),
    *("L1::evict_first", "L1::evict_last", "L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
)
# Each takes the value in memory and then the instruction's.
REDUCTIONS: dict[str, Function] = {
    **LOGIC,
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
_ATOMICS: dict[str, Function] = {
    **REDUCTIONS,
    "exch": lambda _, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def skip_cache_hints(decoder: Decoder) -> None:
    while decoder.option(*_CACHE_HINTS):
        pass


def _access(decoder: Decoder) -> tuple[int, Type, int]:
    """Takes the modifiers of an access, and returns its space, its type and its vector length."""
    decoder.skip_ordering()
    skip_cache_hints(decoder)
    length = int((decoder.option("v2", "v4", "v8") or "v1")[1:])
    return decoder.space(), decoder.type(), length


def _load(decoder: Decoder) -> Operation:
    space, ptx_type, length = _access(decoder)
    writers = decoder.destinations(ptx_type)
    read_address = decoder.address(space)
    size = length * ptx_type.bits // 8

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        loaded = np.zeros((LANES, size), np.uint8)
        loaded[lanes] = warpgroup.memory.read(read_address(warpgroup)[lanes], size)
        for write, values in zip(writers, loaded.view(ptx_type.dtype).T, strict=True):
            write(warpgroup, lanes, values)

    return run


def _store(decoder: Decoder) -> Operation:
    space, ptx_type, length = _access(decoder)
    read_address = decoder.address(space)
    readers = decoder.sources(ptx_type)
    if len(readers) != length:
        raise Unsupported("a store of a vector in one register")

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        values = np.array([read(warpgroup) for read in readers]).T
        warpgroup.memory.write(read_address(warpgroup)[lanes], values[lanes])

    return run


def _atomic(decoder: Decoder) -> Operation:
    name = decoder.require(*_ATOMICS)
    decoder.option("noftz")
    space, ptx_type, length = _access(decoder)
    writers = decoder.destinations(ptx_type) if decoder.opcode == "atom" else []
    read_address = decoder.address(space)
    operands = [decoder.sources(ptx_type) for _ in range(2 if name == "cas" else 1)]
    size = length * ptx_type.bits // 8

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        addresses = read_address(warpgroup)[:, None]
        sources = [
            np.hstack([read(warpgroup).reshape(LANES, -1) for read in vector])
            for vector in operands
        ]
        old = np.zeros_like(sources[0])
        # Lanes may share an address. They go last to first, as a GPU promises no order.
        for lane in np.flatnonzero(lanes)[::-1]:
            old[lane] = warpgroup.memory.read(addresses[lane], size).view(ptx_type.dtype)[0]
            new = _ATOMICS[name](old[lane], *[source[lane] for source in sources])
            warpgroup.memory.write(addresses[lane], new.astype(ptx_type.dtype)[None])
        for write, values in zip(writers, np.hsplit(old, length), strict=False):
            write(warpgroup, lanes, values.ravel())

    return run


def _prefetch(decoder: Decoder) -> Operation:
    decoder.require("tensormap", "L1", "L2")
    decoder.address(decoder.space())
    return do_nothing


DECODERS: Decoders = {
    "ld": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "prefetch": _prefetch,
}
