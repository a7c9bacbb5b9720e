"""Arrays for loops to write into."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def zeros_after(source: Array, like: jax.ShapeDtypeStruct | None = None) -> Array:
    """Zeros like `source`, or `like`, that wait for `source`. Plain ones depend on nothing, so on
    a GPU JAX 0.11 makes those of every layer at the start of a step."""
    wanted = source if like is None else like
    _, zero = lax.optimization_barrier((source, jnp.zeros((), wanted.dtype)))
    return jnp.broadcast_to(zero, wanted.shape)
