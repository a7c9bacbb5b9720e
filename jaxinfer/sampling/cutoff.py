"""Finding the best entries of each row without sorting it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

_INFINITY_BITS = 0x7F800000


def cutoff(gaps: Float[Array, "*rows entries"], mass: Array, wanted: Array) -> Array:
    """The least gap within which a row's mass reaches `wanted`, or infinity. No gap is negative."""
    # Floats without a sign are ordered as their bits are, so those can be bisected.
    bits = lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = jnp.where(bits <= middle[..., None], mass, 0).sum(axis=-1) >= wanted
        return jnp.where(enough, low, middle + 1), jnp.where(enough, middle, high)

    low = jnp.zeros(gaps.shape[:-1], jnp.int32)
    _, limit = lax.fori_loop(0, 31, halve, (low, low + _INFINITY_BITS))
    return lax.bitcast_convert_type(jnp.minimum(limit, _INFINITY_BITS), jnp.float32)[..., None]


def smallest(gaps: Float[Array, "*rows entries"], count: Array) -> Bool[Array, "*rows entries"]:
    """Marks exactly `count` entries, if there are so many. Of equal ones, the first win."""
    limit = cutoff(gaps, jnp.ones_like(gaps), count)
    below, tied = gaps < limit, gaps == limit
    left = count[..., None] - below.sum(axis=-1, keepdims=True)
    return below | (tied & (jnp.cumsum(tied, axis=-1) <= left))
