"""Sampling one row's token. The noise is a pure function of seed, sample index and position."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfer.sampling.filters import (
    Gaps,
    drop_beyond,
    relative_probs,
    split_into_blocks,
    top_p_cutoff,
)
from jaxinfer.sampling.rows import select

BLOCK = 256  # the tokens in each block of `sample`


def noise_key(seed_high: Array, seed_low: Array, sample_index: Array, position: Array) -> Array:
    """Return a token's PRNG key. `jax.random.key` would drop the upper half of a 64-bit seed."""
    key = jax.random.wrap_key_data(jnp.stack([seed_high, seed_low]), impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, sample_index), position)


def greedy(logits: Float[Array, " vocab"]) -> Array:
    """Return the argmax, as two plain reductions that a CPU vectorizes. A row of NaN gives 0."""
    vocab_size = len(logits)
    token_ids = jnp.arange(vocab_size, dtype=jnp.int32)
    return jnp.where(logits == logits.max(), token_ids, vocab_size).min() % vocab_size


def sample(gaps: Gaps, key: Array) -> Array:
    """Sample a token with the Gumbel-max trick: first a block of tokens, then a token in it.

    The two levels are exact, and need far less noise than one value for each token. Gumbel noise,
    unlike an inverse CDF, rarely changes its choice when rounding moves the logits.
    """
    blocks = split_into_blocks(gaps, BLOCK)
    noise = jax.random.gumbel(key, (len(blocks) + BLOCK,), jnp.float32, mode="high")
    block = jnp.argmax(jnp.log(relative_probs(blocks).sum(axis=1)) + noise[BLOCK:])
    return (block * BLOCK + jnp.argmax(noise[:BLOCK] - blocks[block])).astype(jnp.int32)


def sample_top_p(gaps: Gaps, key: Array, top_p: Array) -> Array:
    """Sample with top-p, by rejection.

    A token is sampled as if there were no top-p. Only if top-p would have dropped it is another
    sampled from those that are kept. This is exact, and spares a CPU most of the cutoff searches.
    """
    token = sample(gaps, key)

    def keep_or_resample() -> Array:
        target_mass = top_p * relative_probs(gaps).sum()
        mass_before = jnp.where(gaps < gaps[token], relative_probs(gaps), 0).sum()

        def resample() -> Array:
            kept = drop_beyond(gaps, top_p_cutoff(gaps, target_mass))
            return sample(kept, jax.random.fold_in(key, 1))

        return select(mass_before < target_mass, lambda: token, resample)

    return select(top_p < 1, keep_or_resample, lambda: token)
