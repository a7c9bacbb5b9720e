"""Instructions that move, select and rearrange bits."""

import numpy as np

from scripts.gpu.emulator.instructions.arithmetic import LOGIC
from scripts.gpu.emulator.instructions.decoder import Decoder, Decoders
from scripts.gpu.emulator.instructions.operands import B32, PRED, TYPES, Type
from scripts.gpu.emulator.memory import Array
from scripts.gpu.emulator.threads import LANES, Operation, Warpgroup


def _move(decoder: Decoder) -> Operation:
    ptx_type = decoder.type()
    target, source = decoder.operands
    if isinstance(target, list):
        return _unpack(decoder, ptx_type, TYPES[f"b{ptx_type.bits // len(target)}"])
    if isinstance(source, list):
        return _pack(decoder, ptx_type, TYPES[f"b{ptx_type.bits // len(source)}"])
    # The copy shares the array, so a moved accumulator still gets its running wgmma's result.
    return decoder.elementwise(lambda value: value, ptx_type, ptx_type)


def _unpack(decoder: Decoder, whole: Type, part: Type) -> Operation:
    writers = decoder.destinations(part)
    read = decoder.source(whole)

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        parts = read(warpgroup).view(part.dtype)
        for index, write in enumerate(writers):
            write(warpgroup, lanes, parts[index :: len(writers)])

    return run


def _pack(decoder: Decoder, whole: Type, part: Type) -> Operation:
    write = decoder.destination(whole)
    readers = decoder.sources(part)

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        parts = np.empty(LANES * len(readers), part.dtype)
        for index, read in enumerate(readers):
            parts[index :: len(readers)] = read(warpgroup)
        write(warpgroup, lanes, parts.view(whole.dtype))

    return run


def _select(decoder: Decoder) -> Operation:
    ptx_type = decoder.type()

    def select(first: Array, second: Array, takes_first: Array) -> Array:
        return np.where(takes_first, first, second)

    return decoder.elementwise(select, ptx_type, ptx_type, ptx_type, PRED)


def _logic(decoder: Decoder) -> Operation:
    ptx_type = decoder.type()
    if decoder.opcode == "not":
        return decoder.elementwise(np.invert, ptx_type, ptx_type)
    return decoder.elementwise(LOGIC[decoder.opcode], ptx_type, ptx_type, ptx_type)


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
    ptx_type = decoder.type()
    shift = np.left_shift if decoder.opcode == "shl" else np.right_shift
    width = np.full(LANES, ptx_type.bits, np.uint32)
    return decoder.elementwise(
        lambda value, count: shift(value, np.minimum(count, width).astype(ptx_type.dtype)),
        ptx_type,
        ptx_type,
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
    ptx_type = decoder.type("u32", "s32", "u64", "s64")

    def extract(value: Array, start: Array, length: Array) -> Array:
        start = np.minimum(start & 0xFF, ptx_type.bits).astype(ptx_type.dtype)
        length = np.minimum(length & 0xFF, ptx_type.bits).astype(ptx_type.dtype)
        spare = ptx_type.bits - length
        return np.where(length == 0, 0, value >> start << spare >> spare)

    return decoder.elementwise(extract, ptx_type, ptx_type, B32, B32)


def _insert_field(decoder: Decoder) -> Operation:
    ptx_type = decoder.type("b32", "b64")

    def insert(field: Array, base: Array, start: Array, length: Array) -> Array:
        mask = ~(~np.zeros_like(base) << (length & 0xFF)) << (start & 0xFF)
        return base & ~mask | field << (start & 0xFF) & mask

    return decoder.elementwise(insert, ptx_type, ptx_type, ptx_type, B32, B32)


def _count_bits(decoder: Decoder) -> Operation:
    ptx_type = decoder.type("b32", "b64")
    if decoder.opcode == "popc":
        return decoder.elementwise(np.bitwise_count, B32, ptx_type)
    return decoder.elementwise(lambda value: ptx_type.bits - _bit_length(value), B32, ptx_type)


def _find_top_bit(decoder: Decoder) -> Operation:
    ptx_type = decoder.type("u32", "u64")
    gives_shift = decoder.option("shiftamt")

    def find(value: Array) -> Array:
        length = _bit_length(value)
        return np.where(value == 0, -1, ptx_type.bits - length if gives_shift else length - 1)

    return decoder.elementwise(find, B32, ptx_type)


def _reverse_bits(decoder: Decoder) -> Operation:
    ptx_type = decoder.type("b32", "b64")

    def reverse(value: Array) -> Array:
        bits = np.unpackbits(value.byteswap().view(np.uint8))
        return np.packbits(bits, bitorder="little").view(ptx_type.dtype)

    return decoder.elementwise(reverse, ptx_type, ptx_type)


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
