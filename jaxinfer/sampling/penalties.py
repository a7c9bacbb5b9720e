"""Changes to a row's logits that come before temperature: biases, penalties and masks."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from jaxinfer.sampling.settings import LARGEST, SamplingSettings

Logits = Float[Array, " vocab"]


class TokenHistory(NamedTuple):
    """For each slot. Only slots whose requests use penalties or biases are kept up to date."""

    counts: Int[Array, "slots vocab"]  # twice the count in the output, plus one if in the prompt
    biases: Float[Array, "slots vocab"]


def apply_penalties(
    logits: Logits,
    history: TokenHistory,
    slot: Array,
    drafts: Int[Array, " drafts"],
    settings: SamplingSettings,
) -> Logits:
    """`drafts` come before the row in its step, so the history does not count them yet."""
    counts = history.counts.at[slot].get(mode="clip")
    for draft in drafts:
        counts += 2 * (jnp.arange(len(logits)) == draft)
    in_output = counts // 2
    repetition = settings.repetition_penalty
    adjusted = logits + history.biases.at[slot].get(mode="clip")
    discouraged = jnp.where(adjusted > 0, adjusted / repetition, adjusted * repetition)
    adjusted = jnp.where(counts > 0, discouraged, adjusted)
    adjusted -= settings.frequency_penalty * in_output + settings.presence_penalty * (in_output > 0)
    return jnp.clip(adjusted, -LARGEST, LARGEST)


def count_tokens(
    history: TokenHistory, slots: Array, token_ids: Array, slots_are_unique: bool
) -> TokenHistory:
    places = history.counts.at[slots, token_ids]
    return history._replace(counts=places.add(2, mode="drop", unique_indices=slots_are_unique))


def reset_slot(history: TokenHistory, slot: Array, counts: Array, biases: Array) -> TokenHistory:
    return TokenHistory(history.counts.at[slot].set(counts), history.biases.at[slot].set(biases))


def ban(logits: Logits, banned: UInt8[Array, " vocab/8"]) -> Logits:
    """`banned` has a bit for each token, as `numpy.packbits` lays them out."""
    return jnp.where(jnp.unpackbits(banned, count=len(logits)), -jnp.inf, logits)
