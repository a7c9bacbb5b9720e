"""Choosing a row's token. The noise is a pure function of seed, sample index and position."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfer.sampling.filters import Gaps, in_blocks, keep_within, mass, top_p_cutoff
from jaxinfer.sampling.rows import select

BLOCK = 256


def noise_key(seed_high: Array, seed_low: Array, sample_index: Array, position: Array) -> Array:
    """It takes both halves of the seed: `jax.random.key` would drop the upper one."""
    key = jax.random.wrap_key_data(jnp.stack([seed_high, seed_low]), impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, sample_index), position)


def greedy(logits: Float[Array, " vocab"]) -> Array:
    """`argmax` as two plain reductions, which a CPU vectorises. A row of NaN gives 0."""
    vocab_size = len(logits)
    token_ids = jnp.arange(vocab_size, dtype=jnp.int32)
    return jnp.where(logits == logits.max(), token_ids, vocab_size).min() % vocab_size


def sample(gaps: Gaps, key: Array) -> Array:
    """Draws a block of tokens by its mass, then a token in it: exact, with far less noise to make.

    Gumbel noise, unlike an inverse CDF, rarely changes its choice when rounding moves the logits.
    """
    blocks = in_blocks(gaps, BLOCK)
    noise = jax.random.gumbel(key, (len(blocks) + BLOCK,), jnp.float32, mode="high")
    block = jnp.argmax(jnp.log(mass(blocks).sum(axis=1)) + noise[BLOCK:])
    return (block * BLOCK + jnp.argmax(noise[:BLOCK] - blocks[block])).astype(jnp.int32)


def sample_top_p(gaps: Gaps, key: Array, top_p: Array) -> Array:
    """A token is drawn as if there were no top-p. Only if that would have dropped it is another
    drawn from those kept, which is exact, and spares a CPU most of the searches for the cut-off."""
    token = sample(gaps, key)

    def keep_or_draw_again() -> Array:
        wanted_mass = top_p * mass(gaps).sum()
        mass_before = jnp.where(gaps < gaps[token], mass(gaps), 0).sum()

        def draw_again() -> Array:
            kept = keep_within(gaps, top_p_cutoff(gaps, wanted_mass))
            return sample(kept, jax.random.fold_in(key, 1))

        return select(mass_before < wanted_mass, lambda: token, draw_again)

    return select(top_p < 1, keep_or_draw_again, lambda: token)
