"""Sums along the last axis whose bits do not depend on the other rows.

XLA picks the order of a reduction by its shape, and floats round differently in each order.
Integers do not, so each value is added as two integer digits, relative to its row's largest.
"""

import functools
import operator

import jax.numpy as jnp
from jax import Array, lax

SHORT_ROW = 16  # So few values are simply added one after another, which XLA fuses.
_EXPONENT_BITS = 0x7F80_0000
_SMALLEST_UNIT = 2.0**-100  # Its reciprocal is finite, and no unit is subnormal.


def sum_rows(x: Array, batch_invariant: bool) -> Array:
    """Return `x.sum(axis=-1, keepdims=True)` for float32. An infinite value may make it NaN.

    With `batch_invariant`, each of 8,192 values is off by at most 2**-35 of the row's largest.
    """
    if not batch_invariant:
        return x.sum(axis=-1, keepdims=True)
    if x.shape[-1] <= SHORT_ROW:
        return functools.reduce(operator.add, jnp.split(x, x.shape[-1], axis=-1))
    largest = jnp.abs(x).max(axis=-1, keepdims=True)
    # Scaling by a power of two rounds nothing.
    exponent = lax.bitcast_convert_type(largest, jnp.int32) & _EXPONENT_BITS
    unit = jnp.maximum(lax.bitcast_convert_type(exponent, jnp.float32), _SMALLEST_UNIT)
    # A digit is at most twice the base, and a row of them must fit an int32.
    base = 2.0 ** (30 - x.shape[-1].bit_length())
    scaled = x / unit * base
    high = jnp.trunc(scaled)
    low = jnp.rint((scaled - high) * base)

    def add_up(digits: Array) -> Array:
        return digits.astype(jnp.int32).sum(axis=-1, keepdims=True).astype(jnp.float32)

    total = (add_up(high) + add_up(low) / base) / base * unit
    return jnp.where(jnp.isfinite(largest), total, jnp.nan)
