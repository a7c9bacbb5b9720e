"""Choosing tokens. The noise is a pure function of seed, sample index and output position."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from jaxinfer.sampling.filters import MIN_TEMPERATURE, Gaps, PerRow, keep_top_p
from jaxinfer.sampling.penalties import Logits
from jaxinfer.sampling.rows import by_row

BLOCK = 256


def noise_source(seed: int, index: int, position: int) -> tuple[int, int, int, int]:
    """Both halves of the seed: `jax.random.key` would drop the upper one."""
    return *divmod(seed % 2**64, 2**32), index, position


def greedy(logits: Logits, real: Bool[Array, " vocab"]) -> Int[Array, " rows"]:
    return by_row(lambda row: _first_largest(jnp.where(real, row, -jnp.inf)), logits)


def draw(
    gaps: Gaps, temperature: PerRow, sources: UInt32[Array, "rows 4"], top_p: PerRow | None = None
) -> Int[Array, " rows"]:
    def one(gaps: Array, temperature: Array, source: Array, top_p: Array | None) -> Array:
        return lax.cond(
            temperature < MIN_TEMPERATURE,
            lambda: _first_largest(-gaps),
            lambda: _draw_one(gaps, source) if top_p is None else _draw_within(gaps, source, top_p),
        )

    return by_row(one, gaps, temperature, sources, top_p)


def _draw_within(gaps: Array, source: Array, top_p: Array) -> Array:
    """A token is drawn as if there were no top-p. Only if that would have dropped it is another
    drawn from those kept, which is exact, and spares a CPU most of the searches for the cut-off."""
    token, mass = _draw_one(gaps, source), jnp.exp(-gaps)
    is_kept = (top_p >= 1) | (jnp.where(gaps < gaps[token], mass, 0).sum() < top_p * mass.sum())
    return lax.cond(
        is_kept,
        lambda: token,
        lambda: _draw_one(keep_top_p(gaps[None], top_p[None])[0], source, attempt=1),
    )


def _draw_one(gaps: Array, source: Array, attempt: int = 0) -> Array:
    """Draws a block of tokens by its mass, then a token in it: exact, with far less noise to make.

    Gumbel noise, unlike an inverse CDF, rarely changes its choice when rounding moves the logits.
    """
    key = jax.random.wrap_key_data(source[:2], impl="threefry2x32")
    key = jax.random.fold_in(jax.random.fold_in(key, source[2]), source[3])
    key = jax.random.fold_in(key, attempt) if attempt else key
    blocks = jnp.pad(gaps, (0, -len(gaps) % BLOCK), constant_values=jnp.inf).reshape(-1, BLOCK)
    noise = jax.random.gumbel(key, (len(blocks) + BLOCK,), jnp.float32, mode="high")
    block = jnp.argmax(jnp.log(jnp.exp(-blocks).sum(axis=1)) + noise[BLOCK:])
    return (block * BLOCK + jnp.argmax(noise[:BLOCK] - blocks[block])).astype(jnp.int32)


def _first_largest(values: Array) -> Array:
    """`argmax` as two plain reductions, which a CPU vectorises. A row of NaN gives 0."""
    vocab = len(values)
    return (
        jnp.where(values == values.max(), jnp.arange(vocab, dtype=jnp.int32), vocab).min() % vocab
    )
