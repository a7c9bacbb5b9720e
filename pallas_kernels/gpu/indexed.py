"""Gather and scatter with an address for each thread, which Pallas lacks.

A ref is a matrix in global memory. `rows` and `columns` are arrays of indices in the layout of the
values. The elements of a thread's vector must be adjacent in one row, and aligned.
"""

import itertools
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.gpu.layouts import Ref


def indices(shape: tuple[int, ...], axis: int, layout: Any = plgpu.Layout.WGMMA) -> Array:
    """Return an iota in a tiled layout that is recomputed wherever it is used.

    LLVM hoists Mosaic's own iota out of loops, which costs a register for each element.
    """

    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype("int32"), layout))
    def compute(_: Any) -> mgpu.FragmentedArray:
        tiled = layout.to_mgpu()
        int32 = ir.IntegerType.get_signless(32)
        first = arith.index_cast(int32, next(iter(tiled.thread_idxs(shape)))[axis])
        first = llvm.inline_asm(int32, [first], "mov.b32 $0, $1;", "=r,r", has_side_effects=True)
        zeros = mgpu.FragmentedArray.splat(mgpu.c(0, int32), shape, tiled, is_signed=True)
        registers = zeros.registers.copy()
        is_along_vector = axis == len(shape) - 1
        for register_index in itertools.product(*map(range, registers.shape)):
            offset = tiled.tiling.untile_indices(register_index)[axis]
            elements = [
                arith.addi(first, mgpu.c(offset + element * is_along_vector, int32))
                for element in range(tiled.vector_length)
            ]
            registers[register_index] = vector.from_elements(
                registers[register_index].type, elements
            )
        return mgpu.FragmentedArray(_registers=registers, _layout=tiled, _is_signed=True)

    return compute()


def gather(ref: Ref, rows: Array, columns: Array, layout: Any) -> Array:
    """Return `ref[rows, columns]`."""

    @plgpu.inline_mgpu(
        arg_types=(_read_only(), layout, layout),
        return_type=plgpu.ShapeDtypeStruct(rows.shape, ref.dtype, layout),
    )
    def load(_: Any, matrix: Any, rows: Any, columns: Any) -> mgpu.FragmentedArray:
        element_type = ir.MemRefType(matrix.type).element_type
        vector_type = ir.VectorType.get(rows.registers.flat[0].type.shape, element_type)
        registers = rows.registers.copy()
        for i, address in enumerate(_addresses(matrix, rows, columns)):
            registers.flat[i] = llvm.load(
                vector_type, address, alignment=mgpu.bytewidth(vector_type)
            )
        return mgpu.FragmentedArray(_registers=registers, _layout=rows.layout, _is_signed=None)

    return load(ref, rows, columns)


def look_up(table: Ref, index: Array, layout: Any) -> Array:
    """Return `table[index]` for a vector `table`. A thread's vector must hold equal indices."""

    @plgpu.inline_mgpu(
        arg_types=(_read_only(), layout),
        return_type=plgpu.ShapeDtypeStruct(index.shape, table.dtype, layout),
    )
    def load(_: Any, table: Any, index: Any) -> mgpu.FragmentedArray:
        element_type = ir.MemRefType(table.type).element_type
        vector_type = ir.VectorType.get(index.registers.flat[0].type.shape, element_type)
        start = mgpu.utils.memref_ptr(table)
        registers = index.registers.copy()
        for i, offset in enumerate(_first_indices(index)):
            address = mgpu.utils.getelementptr(start, [offset], element_type)
            registers.flat[i] = vector.broadcast(vector_type, llvm.load(element_type, address))
        return mgpu.FragmentedArray(_registers=registers, _layout=index.layout, _is_signed=None)

    return load(table, index)


def scatter(ref: Ref, rows: Array, columns: Array, values: Array, layout: Any) -> None:
    """Set `ref[rows, columns] = values`, except where the row is negative.

    Each row of `values` must go to consecutive columns of one row of `ref`.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout, layout))
    def store(_: Any, matrix: Any, rows: Any, columns: Any, values: Any) -> None:
        addresses = _addresses(matrix, rows, columns)
        for address, row, value in zip(
            addresses, _first_indices(rows), values.registers.flat, strict=True
        ):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, row, mgpu.c(0, row.type))):
                llvm.store(value, address, alignment=mgpu.bytewidth(value.type))

    store(ref, rows, columns, values)


def keep_branches_apart() -> None:
    """Keep the compilers from joining the branches before and after, which test one condition."""
    plgpu.inline_mgpu()(lambda _: mgpu.utils.warp_barrier())()


def _read_only() -> Any:
    """JAX 0.12 refuses inline code that may write to a kernel's input."""
    return plgpu.RefType(write=False) if jax.__version_info__ >= (0, 12) else plgpu.RefType()


def _first_indices(indices: mgpu.FragmentedArray) -> list[Any]:
    """The first index of each of the thread's vectors."""
    return [vector.extract(register, [], [0]) for register in indices.registers.flat]


def _addresses(matrix: Any, rows: mgpu.FragmentedArray, columns: mgpu.FragmentedArray) -> list[Any]:
    matrix_type = ir.MemRefType(matrix.type)
    start = mgpu.utils.memref_ptr(matrix)
    int64 = ir.IntegerType.get_signless(64)
    row_stride = mgpu.c(matrix_type.shape[1], int64)
    addresses = []
    for row, column in zip(_first_indices(rows), _first_indices(columns), strict=True):
        offset = arith.addi(
            arith.muli(arith.extsi(int64, row), row_stride), arith.extsi(int64, column)
        )
        addresses.append(mgpu.utils.getelementptr(start, [offset], matrix_type.element_type))
    return addresses
