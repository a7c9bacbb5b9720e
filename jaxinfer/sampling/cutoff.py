"""Top-k and top-p selection along the last axis, without sorting.

A gap is how far an entry lies behind the best one, so it is never negative. Such floats are ordered
as their bits are, so a cutoff can be found a few bits at a time. Each entry has a mass: its
probability for top-p, and 1 for top-k.
"""

import operator
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from pallas_kernels import for_cpu

Gaps = Float[Array, "*rows entries"]
Cutoff = Float[Array, "*rows 1"]

_GAP_BITS = 31
_INFINITY_BITS = 0x7F800000
# By an H100's data sheet, testing 15 thresholds takes about as long as reading the entry does.
_BITS_PER_GPU_PASS = 4


def cutoff(gaps: Gaps, mass: Array, target_mass: Array) -> Cutoff:
    """Return the least gap within which a row's mass reaches `target_mass`, or infinity."""
    return cutoff_by(gaps, lambda _: mass, target_mass)


def cutoff_by(gaps: Gaps, mass_fn: Callable[[Gaps], Array], target_mass: Array) -> Cutoff:
    """Like `cutoff`, with the mass as a function of the gap, so that a GPU reads only the gaps."""
    search = _bisect if for_cpu() else _radix_search
    found = search(lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32), mass_fn, target_mass)
    return _as_floats(jnp.minimum(found, _INFINITY_BITS))[..., None]


def smallest(gaps: Gaps, count: Array) -> Bool[Array, "*rows entries"]:
    """Mark the `count` smallest gaps of each row. Among equal gaps, the first ones win."""
    limit = cutoff_by(gaps, jnp.ones_like, count)
    below = gaps < limit
    tied = gaps == limit
    ties_to_keep = count[..., None] - below.sum(axis=-1, keepdims=True)
    return below | (tied & (jnp.cumsum(tied, axis=-1) <= ties_to_keep))


def _bisect(bits: Array, mass_fn: Callable[[Gaps], Array], target_mass: Array) -> Array:
    """Find one bit in each pass, which is the least work if the row stays in the cache."""
    mass = mass_fn(_as_floats(bits))

    def next_bit(i: Array, low: Array) -> Array:
        middle = low + (1 << (_GAP_BITS - 1 - i))
        is_enough = jnp.where(bits < middle[..., None], mass, 0).sum(axis=-1) >= target_mass
        return jnp.where(is_enough, low, middle)

    return lax.fori_loop(0, _GAP_BITS, next_bit, jnp.zeros(bits.shape[:-1], jnp.int32))


def _radix_search(bits: Array, mass_fn: Callable[[Gaps], Array], target_mass: Array) -> Array:
    """Find several bits in each pass, for rows that must be read from memory every time."""
    low = jnp.zeros(bits.shape[:-1], jnp.int32)
    for shift in reversed(range(0, _GAP_BITS, _BITS_PER_GPU_PASS)):
        num_digits = 1 << min(_BITS_PER_GPU_PASS, _GAP_BITS - shift)
        thresholds = [low[..., None] + (digit << shift) for digit in range(1, num_digits)]
        # Entries past the last threshold are not counted, so clipping them changes nothing. It
        # keeps XLA from storing the masses once and reading them back in every pass.
        mass = mass_fn(_as_floats(jnp.minimum(bits, thresholds[-1])))
        masses_below = _sum_together([jnp.where(bits < edge, mass, 0) for edge in thresholds])
        digit = sum(jnp.where(below >= target_mass, 0, 1) for below in masses_below)
        low += digit << shift
    return low


def _sum_together(arrays: list[Array]) -> tuple[Array, ...]:
    """Sum the last axis of each array in one reduction, and so in one pass over their source."""
    return lax.reduce(
        tuple(arrays),
        (jnp.zeros((), arrays[0].dtype),) * len(arrays),
        lambda left, right: tuple(map(operator.add, left, right)),
        (arrays[0].ndim - 1,),
    )


def _as_floats(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
