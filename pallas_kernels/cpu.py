"""What the XLA versions know of the CPU, and how they get vectorized loops out of XLA."""

import operator
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from numpy._core._multiarray_umath import __cpu_features__ as _FEATURES

# It is 0 on CPUs other than x86, where nothing has been measured.
VECTOR_REGISTERS = 32 if _FEATURES.get("AVX512F") else 16 if _FEATURES.get("AVX2") else 0
EMULATES_BFLOAT16 = bool(VECTOR_REGISTERS) and not (
    _FEATURES.get("AVX512BF16") or _FEATURES.get("AVX512_SPR")
)
# These compiler options let LLVM add floats in any order, without which it cannot vectorize
# `sums_in_one_loop`. NaN, infinity, division and functions such as `exp` keep their meaning.
REORDERED_SUMS = {
    "xla_cpu_enable_fast_math": True,
    "xla_cpu_fast_math_honor_nans": True,
    "xla_cpu_fast_math_honor_infs": True,
    "xla_cpu_fast_math_honor_division": True,
    "xla_cpu_fast_math_honor_functions": True,
}


def sums_in_one_loop(terms: Sequence[Array], axis: int) -> list[Array]:
    """Sum each of these float32 arrays along an axis.

    XLA makes one loop of this, which computes the terms as it goes and keeps the sums in registers.
    What the terms have in common is then loaded once.
    """
    if len(terms) == 1 and terms[0].shape[axis] % 2 == 0:
        # XLA would write a lone array out and sum it in its library, which is three times slower.
        first_half, second_half = sums_in_one_loop(jnp.split(terms[0], 2, axis), axis)
        return [first_half + second_half]
    return lax.reduce(
        list(terms),
        [jnp.float32(0)] * len(terms),
        lambda left, right: list(map(operator.add, left, right)),
        dimensions=(axis % terms[0].ndim,),
    )
