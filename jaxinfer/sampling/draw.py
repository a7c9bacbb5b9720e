"""Choosing tokens. The noise is a pure function of seed, sample index and output position."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from jaxinfer.sampling.filters import MIN_TEMPERATURE, Gaps, PerRow, keep_top_p
from jaxinfer.sampling.penalties import Logits

BLOCK = 256


def noise_source(seed: int, index: int, position: int) -> tuple[int, int, int, int]:
    """Both halves of the seed: `jax.random.key` would drop the upper one."""
    return *divmod(seed % 2**64, 2**32), index, position


def greedy(logits: Logits, real: Bool[Array, " vocab"]) -> Int[Array, " rows"]:
    return _first_largest(jnp.where(real, logits, -jnp.inf))


def draw(gaps: Gaps, temperature: PerRow, sources: UInt32[Array, "rows 4"]) -> Int[Array, " rows"]:
    drawn = jax.vmap(_draw_one)(gaps, sources)
    return jnp.where(temperature < MIN_TEMPERATURE, _first_largest(-gaps), drawn)


def draw_with_top_p(
    gaps: Gaps, temperature: PerRow, sources: UInt32[Array, "rows 4"], top_p: PerRow
) -> Int[Array, " rows"]:
    """A token is drawn as if there were no top-p. Only if that would have dropped it is another
    drawn from those kept, which is exact, and spares a CPU most of the searches for the cut-off."""

    def one(gaps: Array, source: Array, top_p: Array) -> Array:
        token, mass = _draw_one(gaps, source), jnp.exp(-gaps)
        is_kept = (top_p >= 1) | (jnp.where(gaps < gaps[token], mass, 0).sum() < top_p * mass.sum())

        def again() -> Array:
            return _draw_one(keep_top_p(gaps[None], top_p[None])[0], source, attempt=1)

        return lax.cond(is_kept, lambda: token, again)

    # A GPU takes both branches, since choosing one would make the host wait.
    drawn = lax.platform_dependent(
        gaps,
        sources,
        jnp.where(temperature < MIN_TEMPERATURE, 1, top_p),
        cpu=lambda *rows: lax.map(lambda row: one(*row), rows),
        default=jax.vmap(one),
    )
    return jnp.where(temperature < MIN_TEMPERATURE, _first_largest(-gaps), drawn)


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
    vocab = values.shape[1]
    is_largest = values == values.max(axis=1, keepdims=True)
    return jnp.where(is_largest, jnp.arange(vocab, dtype=jnp.int32), vocab).min(axis=1) % vocab
