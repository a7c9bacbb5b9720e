"""Instructions that exchange values between the lanes of a warp."""

import numpy as np

from scripts.gpu.emulator.instructions.decoder import Decoder, Decoders, warp_bits
from scripts.gpu.emulator.instructions.loads import REDUCTIONS
from scripts.gpu.emulator.instructions.operands import B32, PRED, S32, Reader, writer
from scripts.gpu.emulator.memory import Array
from scripts.gpu.emulator.ptx import SINK
from scripts.gpu.emulator.threads import ALL, LANE, WARP_SIZE, WARPS, Operation, Warpgroup

_IN_WARP = LANE % WARP_SIZE
_WARP_START = LANE - _IN_WARP


def take_members(decoder: Decoder) -> Reader:
    """Takes the mask of the lanes that must meet at the instruction."""
    decoder.require("sync")
    members = decoder.source(B32)
    decoder.converge_warps(members)
    return members


def _shuffle(decoder: Decoder) -> Operation:
    mode = decoder.require("up", "down", "bfly", "idx")
    value, in_range, *_ = [*decoder.vector(), SINK]
    write_value = writer(value, decoder.type("b32"))
    write_in_range = writer(in_range, PRED)
    read_value = decoder.source(B32)
    read_offset = decoder.source(S32)
    read_limits = decoder.source(S32)
    take_members(decoder)

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        offset = read_offset(warpgroup) & 31
        limits = read_limits(warpgroup)
        segment = limits >> 8 & 31
        first = _IN_WARP & segment
        bound = first | (limits & 31 & ~segment)
        if mode == "up":
            source = _IN_WARP - offset
        elif mode == "down":
            source = _IN_WARP + offset
        elif mode == "bfly":
            source = _IN_WARP ^ offset
        else:
            source = first | (offset & ~segment)
        is_valid = source >= bound if mode == "up" else source <= bound
        values = read_value(warpgroup)
        if lanes is not ALL:  # What an inactive lane supplies is undefined.
            values = np.where(lanes, values, 0xFFFFFFFF)
        write_value(warpgroup, lanes, values[_WARP_START + np.where(is_valid, source, _IN_WARP)])
        write_in_range(warpgroup, lanes, is_valid)

    return run


def _vote(decoder: Decoder) -> Operation:
    mode = decoder.require("all", "any", "uni", "ballot")
    write = decoder.destination(decoder.type("b32" if mode == "ballot" else "pred"))
    read = decoder.source(PRED)
    members = take_members(decoder)

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        voters = warp_bits(lanes) & members(warpgroup)
        ballot = warp_bits(read(warpgroup)) & voters
        results = {
            "ballot": ballot,
            "all": ballot == voters,
            "any": ballot != 0,
            "uni": (ballot == voters) | (ballot == 0),
        }
        write(warpgroup, lanes, results[mode])

    return run


def _reduce(decoder: Decoder) -> Operation:
    reduction = REDUCTIONS[decoder.require("add", "min", "max", "and", "or", "xor")]
    ptx_type = decoder.type("u32", "s32", "b32", "f32")
    if decoder.option("NaN"):
        reduction = np.maximum if reduction is np.fmax else np.minimum
    write = decoder.destination(ptx_type)
    read = decoder.source(ptx_type)
    members = take_members(decoder)

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        others = warp_bits(lanes) & members(warpgroup) & ~(1 << _IN_WARP)
        values = read(warpgroup)
        reduced = values
        for lane, column in enumerate(values.reshape(WARPS, WARP_SIZE).T):
            reduced = np.where(
                others >> lane & 1, reduction(reduced, column.repeat(WARP_SIZE)), reduced
            )
        write(warpgroup, lanes, reduced)

    return run


def _elect(decoder: Decoder) -> Operation:
    leader, is_leader = decoder.vector()
    write_leader = writer(leader, B32)
    write_is_leader = writer(is_leader, PRED)
    members = take_members(decoder)

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        candidates = warp_bits(lanes) & members(warpgroup)
        lowest = np.bitwise_count(~candidates & (candidates - 1))
        write_leader(warpgroup, lanes, lowest)
        write_is_leader(warpgroup, lanes, lowest == _IN_WARP)

    return run


def _active_mask(decoder: Decoder) -> Operation:
    write = decoder.destination(decoder.type("b32"))
    return lambda warpgroup, lanes: write(warpgroup, lanes, warp_bits(lanes))


DECODERS: Decoders = {
    "shfl": _shuffle,
    "vote": _vote,
    "redux": _reduce,
    "elect": _elect,
    "activemask": _active_mask,
}
