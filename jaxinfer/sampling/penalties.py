"""Changes to the logits that come before temperature: biases, penalties and masks."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

Logits = Float[Array, "rows vocab"]
# Far inside float32's range, so that settings and differences of adjusted logits stay finite.
SMALLEST, LARGEST = 1e-30, 1e30


class TokenHistory(NamedTuple):
    """For each slot. Only slots whose requests use penalties or biases are kept up to date."""

    counts: Int[Array, "slots vocab"]  # twice the count in the output, plus one if in the prompt
    biases: Float[Array, "slots vocab"]


class Penalties(NamedTuple):
    active: Array
    repetition: Array
    presence: Array
    frequency: Array
    drafts: Array  # [rows, k] that come before the row; past the vocabulary for none


def penalise(logits: Logits, history: TokenHistory, slots: Array, penalties: Penalties) -> Logits:
    active, repetition, presence, frequency = (column[:, None] for column in penalties[:4])
    rows = jnp.arange(len(slots))[:, None]
    counts = history.counts[slots].at[rows, penalties.drafts].add(2, mode="drop")
    in_output = counts // 2
    adjusted = logits + history.biases[slots]
    discouraged = jnp.where(adjusted > 0, adjusted / repetition, adjusted * repetition)
    adjusted = jnp.where(counts > 0, discouraged, adjusted)
    adjusted -= frequency * in_output + presence * (in_output > 0)
    return jnp.where(active, jnp.clip(adjusted, -LARGEST, LARGEST), logits)


def count_tokens(history: TokenHistory, slots: Array, tokens: Array) -> TokenHistory:
    return history._replace(counts=history.counts.at[slots, tokens].add(2, mode="drop"))


def reset_slot(history: TokenHistory, slot: Array, counts: Array, biases: Array) -> TokenHistory:
    return TokenHistory(history.counts.at[slot].set(counts), history.biases.at[slot].set(biases))


def ban(logits: Logits, banned: UInt8[Array, "rows vocab/8"]) -> Logits:
    """`banned` has a bit for each token, as `numpy.packbits` lays them out."""
    return jnp.where(jnp.unpackbits(banned, axis=1, count=logits.shape[1]), -jnp.inf, logits)
