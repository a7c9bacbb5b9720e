"""Turning bit fields of 16-bit words into 16-bit floats, two values with each instruction.

A register holds two words. Mosaic would shift them one at a time, so this shifts the whole
register, and the masks drop the bits that cross from one word into the other.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

_BOTH_WORDS = 0x0001_0001
_AND_THEN_OR = 0xEA  # the truth table of `(a & b) | c`


class Field(NamedTuple):
    """`width` bits that move from the place `source` of a word to the place `target`."""

    source: int
    target: int
    width: int


def nibbles(words: Array, shift: int, unit: int, dtype: DTypeLike) -> Array:
    """Return `unit * (nibble + mantissa_offset(dtype))` for the four bits from `shift` up.

    Setting a float's exponent is far faster than converting an integer.
    """
    info = jnp.finfo(dtype)
    exponent_bias = info.maxexp - 1
    exponent = exponent_bias + info.nmant + int(math.log2(unit))
    return _assemble(words, [Field(shift, 0, 4)], exponent << info.nmant, dtype)


def mantissa_offset(dtype: DTypeLike) -> int:
    """Return the smallest float whose last mantissa bit is worth 1."""
    return 1 << jnp.finfo(dtype).nmant


def small_floats(
    words: Array, shift: int, source: DTypeLike, dtype: DTypeLike, layout: Any = plgpu.Layout.WGMMA
) -> Array:
    """Return the finite 4- or 8-bit floats from `shift` up, exactly.

    With the exponents' lowest bits aligned, only the bias differs, also for subnormal numbers.
    """
    small = jnp.finfo(source)
    large = jnp.finfo(dtype)
    magnitude = Field(shift, large.nmant - small.nmant, small.bits - 1)
    sign = Field(shift + magnitude.width, 15, 1)
    unbiased = _assemble(words, [magnitude, sign], 0, dtype, layout)
    return unbiased * 2.0 ** (small.minexp - large.minexp)


def _assemble(
    words: Array,
    fields: Sequence[Field],
    constant: int,
    dtype: DTypeLike,
    layout: Any = plgpu.Layout.WGMMA,
) -> Array:
    """Return the floats whose bits are those of the fields and of the constant."""

    def assemble_pair(two_words: Any) -> Any:
        int32 = ir.IntegerType.get_signless(32)
        pair = mgpu.utils.bitcast(two_words, int32)
        result = mgpu.c(constant * _BOTH_WORDS, int32)
        for source, target, width in fields:
            shift = arith.shli if target > source else arith.shrui
            moved = shift(pair, mgpu.c(abs(target - source), int32))
            mask = (((1 << width) - 1) << target) * _BOTH_WORDS
            # Left to itself, the compiler spends two instructions on this.
            code = f"lop3.b32 $0, $1, {mask}, $2, {_AND_THEN_OR};"
            result = llvm.inline_asm(int32, [moved, result], code, "=r,r,r")
        pair_type = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))
        return mgpu.utils.bitcast(result, pair_type)

    @plgpu.inline_mgpu(
        arg_types=(layout,),
        return_type=plgpu.ShapeDtypeStruct(words.shape, jnp.dtype(dtype), layout),
    )
    def assemble(_: Any, words: Any) -> mgpu.FragmentedArray:
        registers = words.registers.copy()
        for i, vector in enumerate(words.registers.flat):
            starts = range(0, words.layout.vector_length, 2)
            pairs = (mgpu.utils.vector_slice(vector, slice(at, at + 2)) for at in starts)
            registers.flat[i] = mgpu.utils.vector_concat(list(map(assemble_pair, pairs)))
        return mgpu.FragmentedArray(_registers=registers, _layout=words.layout, _is_signed=None)

    return assemble(words)
