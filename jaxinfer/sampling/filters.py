"""Temperature, min-p, top-k and top-p, for one row.

These work on gaps. A token's gap is `(max(logits) - logit) / temperature`, so the best token has
gap 0 and survives every filter, and a dropped token has an infinite gap. Each filter returns a
cutoff: the largest gap that it keeps. Tokens that tie with the last one kept are therefore kept
too.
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


def drop_beyond(gaps: Gaps, cutoff: Array) -> Gaps:
    """Drop the tokens whose gap is larger than `cutoff`."""
    return jnp.where(gaps <= cutoff, gaps, jnp.inf)


def min_p_cutoff(min_p: Array) -> Array:
    return -jnp.log(min_p)


def top_k_cutoff(gaps: Gaps, top_k: Array) -> Array:
    return cutoff_by(gaps, jnp.ones_like, top_k)[0]


def small_top_k_cutoff(gaps: Gaps, top_k: Array) -> Array:
    """A faster `top_k_cutoff` for k up to `SMALL_TOP_K`.

    The k best tokens lie in the k blocks with the best tokens, so only those blocks are searched.
    """
    if len(gaps) <= SMALL_TOP_K * _SHORTLIST_BLOCK:
        return top_k_cutoff(gaps, top_k)
    blocks = split_into_blocks(gaps, _SHORTLIST_BLOCK)
    best_gaps = blocks.min(axis=1)
    block_ids = jnp.arange(len(blocks))
    is_earlier_tie = (best_gaps == best_gaps[:, None]) & (block_ids < block_ids[:, None])
    ranks = ((best_gaps < best_gaps[:, None]) | is_earlier_tie).sum(axis=1)
    shortlist = jnp.where(ranks == jnp.arange(SMALL_TOP_K)[:, None], block_ids, 0).sum(axis=1)
    return top_k_cutoff(blocks.at[shortlist].get(mode="clip").ravel(), top_k)


def top_p_cutoff(gaps: Gaps, target_mass: Array) -> Array:
    """`target_mass` is top-p times the sum of the row's `relative_probs`."""
    return cutoff_by(gaps, relative_probs, target_mass)[0]


def relative_probs(gaps: Array) -> Array:
    """Return each token's probability divided by the best token's."""
    return jnp.exp(-gaps)


def split_into_blocks(gaps: Gaps, size: int) -> Float[Array, "blocks size"]:
    """Reshape a row into blocks, and pad the last block with dropped tokens."""
    return jnp.pad(gaps, (0, -len(gaps) % size), constant_values=jnp.inf).reshape(-1, size)
