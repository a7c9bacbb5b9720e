"""Loads and stores in which each thread has addresses of its own, which Pallas lacks.

A ref is a matrix in global memory. `rows` and `columns` are arrays of indices in the layout of the
values. The few elements of a thread's vector must be neighbours in one row, and aligned.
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
    """An iota in a tiled layout, which is computed where it is used.

    LLVM moves each element of Mosaic's own iota out of the loops, into a register of its own.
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
        for place in itertools.product(*map(range, registers.shape)):
            offset = tiled.tiling.untile_indices(place)[axis]
            elements = [
                arith.addi(first, mgpu.c(offset + element * is_along_vector, int32))
                for element in range(tiled.vector_length)
            ]
            registers[place] = vector.from_elements(registers[place].type, elements)
        return mgpu.FragmentedArray(_registers=registers, _layout=tiled, _is_signed=True)

    return compute()


def gather(ref: Ref, rows: Array, columns: Array, layout: Any) -> Array:
    """Returns `ref[rows, columns]`."""

    @plgpu.inline_mgpu(
        arg_types=(_read_only(), layout, layout),
        return_type=plgpu.ShapeDtypeStruct(rows.shape, ref.dtype, layout),
    )
    def load(_: Any, matrix: Any, rows: Any, columns: Any) -> mgpu.FragmentedArray:
        element = ir.MemRefType(matrix.type).element_type
        loaded = ir.VectorType.get(rows.registers.flat[0].type.shape, element)
        registers = rows.registers.copy()
        for number, address in enumerate(_addresses(matrix, rows, columns)):
            registers.flat[number] = llvm.load(loaded, address, alignment=mgpu.bytewidth(loaded))
        return mgpu.FragmentedArray(_registers=registers, _layout=rows.layout, _is_signed=None)

    return load(ref, rows, columns)


def scatter(ref: Ref, rows: Array, columns: Array, values: Array, layout: Any) -> None:
    """Sets `ref[rows, columns] = values`, except where the row is negative.

    Each row of `values` must go to consecutive columns of one row of `ref`.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout, layout))
    def store(_: Any, matrix: Any, rows: Any, columns: Any, values: Any) -> None:
        addresses = _addresses(matrix, rows, columns)
        for address, row, value in zip(
            addresses, _leading(rows), values.registers.flat, strict=True
        ):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, row, mgpu.c(0, row.type))):
                llvm.store(value, address, alignment=mgpu.bytewidth(value.type))

    store(ref, rows, columns, values)


def _read_only() -> Any:
    """JAX 0.12 refuses inline code that may write to a kernel's input."""
    return plgpu.RefType(write=False) if jax.__version_info__ >= (0, 12) else plgpu.RefType()


def _leading(indices: mgpu.FragmentedArray) -> list[Any]:
    """The first index of each of the thread's vectors."""
    return [vector.extract(register, [], [0]) for register in indices.registers.flat]


def _addresses(matrix: Any, rows: mgpu.FragmentedArray, columns: mgpu.FragmentedArray) -> list[Any]:
    matrix_type = ir.MemRefType(matrix.type)
    start = mgpu.utils.memref_ptr(matrix)
    int64 = ir.IntegerType.get_signless(64)
    width = mgpu.c(matrix_type.shape[1], int64)
    addresses = []
    for row, column in zip(_leading(rows), _leading(columns), strict=True):
        offset = arith.addi(arith.muli(arith.extsi(int64, row), width), arith.extsi(int64, column))
        addresses.append(mgpu.utils.getelementptr(start, [offset], matrix_type.element_type))
    return addresses
