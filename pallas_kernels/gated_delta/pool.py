"""Reading and writing the pool of states, float32[states, value_heads, key_size, value_size]."""

import jax.numpy as jnp
from jax import Array

# As a source this is a state of zeros, and as a destination it discards the state.
NO_STATE = -1


def read_states(pool: Array, sources: Array) -> Array:
    """Gather states. Zeros are selected and not multiplied in, as a stale state may hold NaN."""
    is_stored = (sources != NO_STATE)[..., None, None, None]
    return jnp.where(is_stored, pool.at[sources].get(mode="clip", wrap_negative_indices=False), 0)


def write_states(pool: Array, destinations: Array, states: Array) -> Array:
    return pool.at[destinations].set(states, mode="drop", wrap_negative_indices=False)
