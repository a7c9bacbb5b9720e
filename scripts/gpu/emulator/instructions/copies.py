"""Asynchronous copies: cp.async and TMA.

A load poisons its target at once, and lands when it is waited for. A store happens when it is
waited for, and stores poison wherever its source has changed since it started.
"""

from collections.abc import Callable

import numpy as np

from scripts.gpu.emulator.errors import KernelFault, Unsupported
from scripts.gpu.emulator.instructions.decoder import Decoder, Decoders
from scripts.gpu.emulator.instructions.loads import REDUCTIONS, skip_cache_hints
from scripts.gpu.emulator.instructions.operands import B32, S32
from scripts.gpu.emulator.memory import POISON, SHARED_WINDOW, Array, Region
from scripts.gpu.emulator.synchronization import AsyncGroups, MBarrier
from scripts.gpu.emulator.tensor_map import CHUNK, TensorMap
from scripts.gpu.emulator.threads import LANE, LANES, Operation, Warpgroup

_SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")


def group_operation(
    decoder: Decoder, select: Callable[[Warpgroup], AsyncGroups]
) -> Operation | None:
    """Decodes the instruction if it commits or waits for a group."""
    if decoder.option("commit_group"):
        return lambda warpgroup, lanes: select(warpgroup).commit(lanes)
    if wait := decoder.option("wait_group", "wait_all"):
        groups_left = decoder.literal() if wait == "wait_group" else -1
        return lambda warpgroup, lanes: select(warpgroup).wait(lanes, groups_left)
    return None


def poison_changes(before: Array, after: Array) -> Array:
    """Poison what changed, since an asynchronous reader may read at any time in between."""
    return np.where(before == after, after, np.iinfo(after.dtype).max)


def _copy(decoder: Decoder) -> Operation:
    decoder.require("async")
    if not decoder.option("bulk"):
        return group_operation(decoder, lambda warpgroup: warpgroup.copies) or _thread_copy(decoder)
    decoder.option("read")
    if operation := group_operation(decoder, lambda warpgroup: warpgroup.bulk_stores):
        return operation
    rank = None
    if decoder.option("tensor"):
        rank = int(decoder.require("1d", "2d", "3d", "4d", "5d")[0])
        decoder.option("tile")
    decoder.require("global")
    decoder.require(*_SHARED_SPACES)
    if decoder.require("mbarrier::complete_tx::bytes", "bulk_group") == "bulk_group":
        return _tensor_store(decoder, rank) if rank else _bulk_store(decoder)
    return _tensor_load(decoder, rank) if rank else _bulk_load(decoder)


def _thread_copy(decoder: Decoder) -> Operation:
    skip_cache_hints(decoder)
    decoder.require(*_SHARED_SPACES)
    decoder.require("global")
    read_target = decoder.address(0)
    read_source = decoder.address(0)
    size = decoder.literal()
    read_valid_bytes = decoder.source(B32) if decoder.operands else None

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        targets = read_target(warpgroup)
        valid_bytes = read_valid_bytes(warpgroup) if read_valid_bytes else np.full(LANES, size)
        reading = lanes & (valid_bytes > 0)
        data = np.zeros((LANES, size), np.uint8)
        data[reading] = warpgroup.memory.read(read_source(warpgroup)[reading], size)
        if read_valid_bytes:
            data[np.arange(size) >= valid_bytes[:, None]] = 0
        shared = warpgroup.memory.shared
        shared.write(targets[lanes], np.full_like(data[lanes], POISON))
        warpgroup.copies.start(lanes, lambda due: shared.write(targets[due], data[due]))

    return run


def _bulk_load(decoder: Decoder) -> Operation:
    read_target = decoder.address(0)
    read_source = decoder.address(0)
    read_size = decoder.source(B32)
    read_barrier = decoder.address(SHARED_WINDOW)

    def start(warpgroup: Warpgroup, lane: int) -> None:
        offsets = _chunk_offsets(int(read_size(warpgroup)[lane]))
        data = warpgroup.memory.read(read_source(warpgroup)[lane] + offsets, CHUNK)
        barrier = warpgroup.block.mbarrier_at(int(read_barrier(warpgroup)[lane]))
        _start_load(warpgroup.memory.shared, read_target(warpgroup)[lane] + offsets, data, barrier)

    return _for_each_lane(start)


def _tensor_load(decoder: Decoder, rank: int) -> Operation:
    read_target = decoder.address(0)
    read_box = _take_box(decoder, rank)
    read_barrier = decoder.address(SHARED_WINDOW)

    def start(warpgroup: Warpgroup, lane: int) -> None:
        tensor, corner = read_box(warpgroup, lane)
        targets = tensor.shared_chunks(int(read_target(warpgroup)[lane]))
        barrier = warpgroup.block.mbarrier_at(int(read_barrier(warpgroup)[lane]))
        _start_load(
            warpgroup.memory.shared, targets, tensor.load(warpgroup.memory, corner), barrier
        )

    return _for_each_lane(start)


def _bulk_store(decoder: Decoder) -> Operation:
    read_target = decoder.address(0)
    read_source = decoder.address(0)
    read_size = decoder.source(B32)

    def start(warpgroup: Warpgroup, lane: int) -> None:
        offsets = _chunk_offsets(int(read_size(warpgroup)[lane]))
        targets = read_target(warpgroup)[lane] + offsets
        sources = read_source(warpgroup)[lane] + offsets
        _start_store(warpgroup, lane, sources, lambda data: warpgroup.memory.write(targets, data))

    return _for_each_lane(start)


def _tensor_store(decoder: Decoder, rank: int) -> Operation:
    reduction = REDUCTIONS[decoder.require(*REDUCTIONS)] if decoder.option("reduce") else None
    read_box = _take_box(decoder, rank)
    read_source = decoder.address(0)

    def start(warpgroup: Warpgroup, lane: int) -> None:
        tensor, corner = read_box(warpgroup, lane)
        warpgroup.memory.locate(tensor.address)[0].require_writable()
        target, in_box = tensor.overlap(warpgroup.memory, corner)

        def store(data: Array) -> None:
            values = data.view(tensor.dtype).reshape(tensor.box)[in_box]
            target[...] = reduction(target, values) if reduction else values

        _start_store(
            warpgroup, lane, tensor.shared_chunks(int(read_source(warpgroup)[lane])), store
        )

    return _for_each_lane(start)


def _for_each_lane(start: Callable[[Warpgroup, int], None]) -> Operation:
    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        for lane in np.flatnonzero(lanes).tolist():
            start(warpgroup, lane)

    return run


def _take_box(
    decoder: Decoder, rank: int
) -> Callable[[Warpgroup, int], tuple[TensorMap, list[int]]]:
    read_descriptor = decoder.address(0)
    coordinates = decoder.sources(S32)[::-1]
    if len(coordinates) != rank:
        raise Unsupported(f"a box of rank {rank} with {len(coordinates)} coordinates")

    def read_box(warpgroup: Warpgroup, lane: int) -> tuple[TensorMap, list[int]]:
        first_word = (
            warpgroup.memory.read(read_descriptor(warpgroup)[[lane]], 8).view(np.uint64).item()
        )
        tensor = warpgroup.block.config.tensor_maps.get(first_word)
        if tensor is None or len(tensor.box) != rank:
            raise KernelFault(f"a tensor copy's address holds no descriptor of rank {rank}")
        return tensor, [int(read(warpgroup)[lane]) for read in coordinates]

    return read_box


def _chunk_offsets(size: int) -> Array:
    if size == 0 or size % CHUNK:
        raise KernelFault(f"a bulk copy of {size} bytes, which is no positive multiple of {CHUNK}")
    return np.arange(0, size, CHUNK)


def _start_load(shared: Region, targets: Array, data: Array, barrier: MBarrier) -> None:
    def land() -> None:
        shared.write(targets, data)
        barrier.expect_bytes(-data.nbytes)

    shared.write(targets, np.full_like(data, POISON))
    barrier.copies.append(land)


def _start_store(
    warpgroup: Warpgroup, lane: int, sources: Array, store: Callable[[Array], None]
) -> None:
    def read() -> Array:
        return warpgroup.memory.shared.read(sources, CHUNK).view(np.uint64)

    before = read()
    warpgroup.bulk_stores.start(
        np.equal(LANE, lane), lambda _: store(poison_changes(before, read()))
    )


DECODERS: Decoders = {"cp": _copy}
