"""`mma` and `wgmma` on 16-bit floats, and the loads and stores of their 8 x 8 matrices.

In every fragment, lane 4 * row + pair of a warp holds columns 2 * pair and 2 * pair + 1 of a row
of an 8 x 8 matrix. A reshape of the registers therefore gives the operand.
"""

import functools
from collections.abc import Callable

import numpy as np

from scripts.gpu.emulator.errors import KernelFault, Unsupported
from scripts.gpu.emulator.instructions.copies import group_operation, poison_changes
from scripts.gpu.emulator.instructions.decoder import Decoder, Decoders, do_nothing
from scripts.gpu.emulator.instructions.operands import B32, B64, F32, PRED, Reader, Type, uniform
from scripts.gpu.emulator.memory import Array, swizzle
from scripts.gpu.emulator.threads import ALL, LANES, WARP_SIZE, WARPS, Operation, Warpgroup

_ROW_BYTES = 16
_WGMMA_ROWS = 64
_WGMMA_DEPTH = 16
_SWIZZLE_BYTES = (16, 128, 64, 32)  # by the top two bits of a matrix descriptor


def _to_matrices(registers: list[Array], dtype: np.dtype) -> Array:
    """Rearrange 32-bit registers of two 16-bit values as [register, warp, 8, 8]."""
    return np.array(registers).view(dtype).reshape(-1, WARPS, 8, 8)


def _left_operand(registers: list[Array], ptx_type: Type) -> Array:
    """Return the [warp, 16, depth] operand, whose 8 x 8 matrices the registers hold by columns."""
    matrices = _to_matrices(registers, ptx_type.dtype).reshape(-1, 2, WARPS, 8, 8)
    return matrices.transpose(2, 1, 3, 0, 4).reshape(WARPS, 16, -1).astype(np.float32)


def _to_accumulators(result: Array) -> Array:
    """Rearrange [warp, 16, columns] values as [register, lane]."""
    # The axes are: warp, upper or lower matrix, row, matrix column, pair, place in the pair.
    split = result.reshape(WARPS, 2, 8, -1, 4, 2)
    return split.transpose(3, 1, 5, 0, 2, 4).reshape(-1, LANES)


def _matmul(left: Array, right: Array) -> Array:
    """A tensor core treats all rows alike, but a float32 BLAS may round a row by its place."""
    return (left.astype(np.float64) @ right.astype(np.float64)).astype(np.float32)


def _read_all(readers: list[Reader], warpgroup: Warpgroup) -> list[Array]:
    return [read(warpgroup) for read in readers]


def _take_aligned(decoder: Decoder) -> None:
    decoder.require("sync")
    decoder.require("aligned")
    decoder.converge_warps()


def _take_input_type(decoder: Decoder) -> Type:
    decoder.type("f32")
    ptx_type = decoder.type("bf16", "f16")
    decoder.type(ptx_type.name)
    return ptx_type


def _mma(decoder: Decoder) -> Operation:
    _take_aligned(decoder)
    decoder.require("m16n8k16", "m16n8k8")
    if [decoder.require("row", "col") for _ in range(2)] != ["row", "col"]:
        raise Unsupported("a layout other than .row.col")
    ptx_type = _take_input_type(decoder)
    decoder.type("f32")
    writers = decoder.destinations(F32)
    left = decoder.sources(B32)
    right = decoder.sources(B32)
    addends = decoder.sources(F32)

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        a = _left_operand(_read_all(left, warpgroup), ptx_type)
        # A row of these matrices is a column of the right operand.
        columns = _to_matrices(_read_all(right, warpgroup), ptx_type.dtype)
        b = columns.transpose(1, 0, 3, 2).reshape(WARPS, -1, 8).astype(np.float32)
        accs = _to_accumulators(_matmul(a, b)) + np.array(_read_all(addends, warpgroup))
        for write, acc in zip(writers, accs, strict=True):
            write(warpgroup, lanes, acc)

    return run


def _wgmma(decoder: Decoder) -> Operation:
    _take_aligned(decoder)
    decoder.converge_warpgroup()
    if decoder.option("fence"):
        return do_nothing
    return group_operation(decoder, lambda warpgroup: warpgroup.matmuls) or _start_wgmma(decoder)


def _start_wgmma(decoder: Decoder) -> Operation:
    """Decode `wgmma.mma_async`. Its accumulators hold NaN until the wait fills them in place."""
    decoder.require("mma_async")
    ptx_type = _take_input_type(decoder)
    decoder.operands.insert(0, decoder.operands[0])  # The accumulators are read and written.
    writers = decoder.destinations(F32)
    addends = decoder.sources(F32)
    columns = 2 * len(addends)
    decoder.require(f"m{_WGMMA_ROWS}n{columns}k{_WGMMA_DEPTH}")
    left_in_registers = isinstance(decoder.operands[0], list)
    left = decoder.sources(B32 if left_in_registers else B64)
    right = decoder.source(B64)
    accumulates = decoder.source(PRED)
    sign = decoder.literal() * decoder.literal()
    left_is_transposed = not left_in_registers and bool(decoder.literal())
    right_is_transposed = bool(decoder.literal())

    def start_left(warpgroup: Warpgroup) -> Callable[[], Array]:
        if left_in_registers:
            operand = _left_operand(_read_all(left, warpgroup), ptx_type).reshape(_WGMMA_ROWS, -1)
            return lambda: operand
        return _start_reading(warpgroup, left[0], _WGMMA_ROWS, left_is_transposed, ptx_type)

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        if lanes is not ALL:
            raise KernelFault("only part of a warpgroup starts a wgmma")
        finish_left = start_left(warpgroup)
        finish_right = _start_reading(warpgroup, right, columns, right_is_transposed, ptx_type)
        initial_accs = (
            _read_all(addends, warpgroup) if uniform(accumulates(warpgroup), lanes) else [0]
        )
        accs = np.full((len(writers), LANES), np.nan, np.float32)

        def complete(_: Array) -> None:
            result = sign * _matmul(finish_left(), finish_right().T)
            accs[...] = _to_accumulators(result) + np.array(initial_accs, np.float32)

        for write, acc in zip(writers, accs, strict=True):
            write(warpgroup, lanes, acc)
        warpgroup.matmuls.start(lanes, complete)

    return run


def _start_reading(
    warpgroup: Warpgroup, read_descriptor: Reader, rows: int, is_transposed: bool, ptx_type: Type
) -> Callable[[], Array]:
    """Return a closure that reads the [rows, depth] operand, with NaN wherever it has changed."""
    addresses = _operand_addresses(uniform(read_descriptor(warpgroup), ALL), rows, is_transposed)

    def read() -> Array:
        return warpgroup.memory.shared.read(addresses, _ROW_BYTES).view(np.uint16)

    def finish() -> Array:
        values = poison_changes(before, read()).view(ptx_type.dtype).astype(np.float32)
        return values.reshape(-1, rows).T if is_transposed else values.reshape(rows, -1)

    before = read()
    return finish


@functools.lru_cache(maxsize=4096)
def _operand_addresses(descriptor: int, rows: int, is_transposed: bool) -> Array:
    """Return the addresses of an operand's 16-byte runs.

    They are [rows, depth / 8], or for a transposed operand, [depth, rows / 8].
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = _SWIZZLE_BYTES[descriptor >> 62]
    if width == _ROW_BYTES or descriptor >> 49 & 7:
        raise Unsupported("a wgmma operand without a swizzle, or with a base offset")
    line, run = np.indices((_WGMMA_DEPTH, rows // 8) if is_transposed else (rows, 2))
    tile, within = np.divmod(run * _ROW_BYTES, width)
    return swizzle(start + line // 8 * stride + line % 8 * width + tile * leading + within, width)


def _matrix_access(decoder: Decoder) -> tuple[int, bool, int]:
    """Takes the modifiers, and returns the count of matrices, whether to transpose, and space."""
    _take_aligned(decoder)
    decoder.require("m8n8")
    decoder.type("b16")
    return int(decoder.require("x1", "x2", "x4")[1]), bool(decoder.option("trans")), decoder.space()


def _row_addresses(addresses: Array, warps: Array, count: int) -> Array:
    """Lane 8 * matrix + row of a warp gives that row's address."""
    return addresses.reshape(WARPS, WARP_SIZE)[warps, : 8 * count].ravel()


def _load_matrices(decoder: Decoder) -> Operation:
    count, transposes, space = _matrix_access(decoder)
    writers = decoder.destinations(B32)
    read_address = decoder.address(space)

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        warps = lanes[::WARP_SIZE]
        rows = warpgroup.memory.read(
            _row_addresses(read_address(warpgroup), warps, count), _ROW_BYTES
        )
        matrices = np.zeros((WARPS, count, 8, 8), np.uint16)
        matrices[warps] = rows.view(np.uint16).reshape(-1, count, 8, 8)
        ordered = matrices.transpose((1, 0, 3, 2) if transposes else (1, 0, 2, 3))
        registers = np.ascontiguousarray(ordered).view(np.uint32).reshape(count, LANES)
        for write, values in zip(writers, registers, strict=True):
            write(warpgroup, lanes, values)

    return run


def _store_matrices(decoder: Decoder) -> Operation:
    count, transposes, space = _matrix_access(decoder)
    read_address = decoder.address(space)
    readers = decoder.sources(B32)

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        warps = lanes[::WARP_SIZE]
        matrices = _to_matrices(_read_all(readers, warpgroup), np.dtype(np.uint16))
        rows = matrices.transpose((1, 0, 3, 2) if transposes else (1, 0, 2, 3))[warps]
        warpgroup.memory.write(
            _row_addresses(read_address(warpgroup), warps, count), rows.reshape(-1, 8)
        )

    return run


def _transpose_matrix(decoder: Decoder) -> Operation:
    _take_aligned(decoder)
    for modifier in ("m8n8", "trans", "b16"):
        decoder.require(modifier)

    def transpose(register: Array) -> Array:
        return _to_matrices([register], np.dtype(np.uint16)).mT.ravel().view(np.uint32)

    return decoder.elementwise(transpose, B32, B32)


DECODERS: Decoders = {
    "mma": _mma,
    "wgmma": _wgmma,
    "ldmatrix": _load_matrices,
    "stmatrix": _store_matrices,
    "movmatrix": _transpose_matrix,
}
