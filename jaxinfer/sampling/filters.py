"""Temperature, min-p, top-k and top-p, for one row.

They work on gaps: how far each token's tempered logit lies below the best. The best token has gap
0 and survives every filter; a dropped token has an infinite gap. Tokens that are tied with the
last one kept are kept too.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfer.sampling.cutoff import cutoff_by

Gaps = Float[Array, " vocab"]

# Below this a temperature means greedy.
MIN_TEMPERATURE = 1e-5
# The largest k for `small_top_k_cutoff`. It covers the values that models recommend.
SMALL_TOP_K = 64
_SHORTLIST_BLOCK = 128


def apply_temperature(logits: Float[Array, " vocab"], temperature: Array) -> Gaps:
    return (logits.max() - logits) / jnp.maximum(temperature, MIN_TEMPERATURE)


def keep_within(gaps: Gaps, cutoff: Array) -> Gaps:
    return jnp.where(gaps <= cutoff, gaps, jnp.inf)


def min_p_cutoff(min_p: Array) -> Array:
    return -jnp.log(min_p)


def top_k_cutoff(gaps: Gaps, top_k: Array) -> Array:
    return cutoff_by(gaps, jnp.ones_like, top_k)[0]


def small_top_k_cutoff(gaps: Gaps, top_k: Array) -> Array:
    """The k best tokens lie in the k blocks with the best tokens, so only those are searched."""
    if len(gaps) <= SMALL_TOP_K * _SHORTLIST_BLOCK:
        return top_k_cutoff(gaps, top_k)
    blocks = in_blocks(gaps, _SHORTLIST_BLOCK)
    best = blocks.min(axis=1)
    numbers = jnp.arange(len(blocks))
    is_earlier_tie = (best == best[:, None]) & (numbers < numbers[:, None])
    ranks = ((best < best[:, None]) | is_earlier_tie).sum(axis=1)
    shortlist = jnp.where(ranks == jnp.arange(SMALL_TOP_K)[:, None], numbers, 0).sum(axis=1)
    return top_k_cutoff(blocks.at[shortlist].get(mode="clip").ravel(), top_k)


def top_p_cutoff(gaps: Gaps, wanted_mass: Array) -> Array:
    """`wanted_mass` is top-p times the row's whole `mass`."""
    return cutoff_by(gaps, mass, wanted_mass)[0]


def mass(gaps: Array) -> Array:
    """Probabilities, relative to the best token's."""
    return jnp.exp(-gaps)


def in_blocks(gaps: Gaps, size: int) -> Float[Array, "blocks size"]:
    """The last block is filled up with dropped tokens."""
    return jnp.pad(gaps, (0, -len(gaps) % size), constant_values=jnp.inf).reshape(-1, size)
