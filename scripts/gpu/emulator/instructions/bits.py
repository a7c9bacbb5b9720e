"""Instructions that move, select and rearrange bits."""

import numpy as np

from scripts.gpu.emulator.instructions.arithmetic import LOGIC
from scripts.gpu.emulator.instructions.decoder import Decoder, Decoders
from scripts.gpu.emulator.instructions.operands import B32, PRED, TYPES, Type
from scripts.gpu.emulator.memory import Array
from scripts.gpu.emulator.threads import LANES, Operation, Warpgroup


def _move(decoder: Decoder) -> Operation:
    kind = decoder.type()
    target, source = decoder.operands
    if isinstance(target, list):
        return _unpack(decoder, kind, TYPES[f"b{kind.bits // len(target)}"])
    if isinstance(source, list):
        return _pack(decoder, kind, TYPES[f"b{kind.bits // len(source)}"])
    # The copy shares the array, so a moved accumulator still gets its running wgmma's result.
    return decoder.elementwise(lambda value: value, kind, kind)


def _unpack(decoder: Decoder, whole: Type, part: Type) -> Operation:
    writers = decoder.destinations(part)
    read = decoder.source(whole)

    def run(group: Warpgroup, lanes: Array) -> None:
        parts = read(group).view(part.dtype)
        for index, write in enumerate(writers):
            write(group, lanes, parts[index :: len(writers)])

    return run


def _pack(decoder: Decoder, whole: Type, part: Type) -> Operation:
    write = decoder.destination(whole)
    readers = decoder.sources(part)

    def run(group: Warpgroup, lanes: Array) -> None:
        parts = np.empty(LANES * len(readers), part.dtype)
        for index, read in enumerate(readers):
            parts[index :: len(readers)] = read(group)
        write(group, lanes, parts.view(whole.dtype))

    return run


def _select(decoder: Decoder) -> Operation:
    kind = decoder.type()

    def select(first: Array, second: Array, takes_first: Array) -> Array:
        return np.where(takes_first, first, second)

    return decoder.elementwise(select, kind, kind, kind, PRED)


def _logic(decoder: Decoder) -> Operation:
    kind = decoder.type()
    if decoder.opcode == "not":
        return decoder.elementwise(np.invert, kind, kind)
    return decoder.elementwise(LOGIC[decoder.opcode], kind, kind, kind)


def _truth_table(decoder: Decoder) -> Operation:
    def look_up(a: Array, b: Array, c: Array, table: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            matches = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            result |= matches * (table >> row & 1)
        return result

    return decoder.elementwise(look_up, decoder.type("b32"), B32, B32, B32, B32)


def _shift(decoder: Decoder) -> Operation:
    """NumPy, like PTX, shifts every bit out when the count is the width or more."""
    kind = decoder.type()
    shift = np.left_shift if decoder.opcode == "shl" else np.right_shift
    width = np.full(LANES, kind.bits, np.uint32)
    return decoder.elementwise(
        lambda value, count: shift(value, np.minimum(count, width).astype(kind.dtype)),
        kind,
        kind,
        B32,
    )


def _funnel_shift(decoder: Decoder) -> Operation:
    is_left = decoder.require("l", "r") == "l"
    wraps = decoder.require("wrap", "clamp") == "wrap"

    def shift(low: Array, high: Array, count: Array) -> Array:
        count = count & 31 if wraps else np.minimum(count, 32)
        both = _join(low, high)
        return both << count >> 32 if is_left else both >> count

    return decoder.elementwise(shift, decoder.type("b32"), B32, B32, B32)


def _permute_bytes(decoder: Decoder) -> Operation:
    def permute(low: Array, high: Array, selectors: Array) -> Array:
        both = _join(low, high)
        result = np.zeros_like(both)
        for place in range(4):
            selector = selectors >> 4 * place
            byte = both >> (selector & 7) * 8 & 0xFF
            result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
        return result

    return decoder.elementwise(permute, decoder.type("b32"), B32, B32, B32)


def _extract_field(decoder: Decoder) -> Operation:
    kind = decoder.type("u32", "s32", "u64", "s64")

    def extract(value: Array, start: Array, length: Array) -> Array:
        start = np.minimum(start & 0xFF, kind.bits).astype(kind.dtype)
        length = np.minimum(length & 0xFF, kind.bits).astype(kind.dtype)
        spare = kind.bits - length
        return np.where(length == 0, 0, value >> start << spare >> spare)

    return decoder.elementwise(extract, kind, kind, B32, B32)


def _insert_field(decoder: Decoder) -> Operation:
    kind = decoder.type("b32", "b64")

    def insert(field: Array, base: Array, start: Array, length: Array) -> Array:
        mask = ~(~np.zeros_like(base) << (length & 0xFF)) << (start & 0xFF)
        return base & ~mask | field << (start & 0xFF) & mask

    return decoder.elementwise(insert, kind, kind, kind, B32, B32)


def _count_bits(decoder: Decoder) -> Operation:
    kind = decoder.type("b32", "b64")
    if decoder.opcode == "popc":
        return decoder.elementwise(np.bitwise_count, B32, kind)
    return decoder.elementwise(lambda value: kind.bits - _bit_length(value), B32, kind)


def _find_top_bit(decoder: Decoder) -> Operation:
    kind = decoder.type("u32", "u64")
    gives_shift = decoder.option("shiftamt")

    def find(value: Array) -> Array:
        length = _bit_length(value)
        return np.where(value == 0, -1, kind.bits - length if gives_shift else length - 1)

    return decoder.elementwise(find, B32, kind)


def _reverse_bits(decoder: Decoder) -> Operation:
    kind = decoder.type("b32", "b64")

    def reverse(value: Array) -> Array:
        bits = np.unpackbits(value.byteswap().view(np.uint8))
        return np.packbits(bits, bitorder="little").view(kind.dtype)

    return decoder.elementwise(reverse, kind, kind)


def _join(low: Array, high: Array) -> Array:
    return high.astype(np.uint64) << 32 | low


def _bit_length(values: Array) -> Array:
    return np.array([value.bit_length() for value in values.tolist()])


DECODERS: Decoders = {
    **dict.fromkeys([*LOGIC, "not"], _logic),
    "mov": _move,
    "selp": _select,
    "lop3": _truth_table,
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel_shift,
    "prmt": _permute_bytes,
    "bfe": _extract_field,
    "bfi": _insert_field,
    "popc": _count_bits,
    "clz": _count_bits,
    "bfind": _find_top_bit,
    "brev": _reverse_bits,
}
