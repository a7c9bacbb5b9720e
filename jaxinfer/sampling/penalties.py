"""Changes to a row's logits that come before temperature: biases, penalties and masks."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from jaxinfer.sampling.settings import LARGEST, SamplingSettings

Logits = Float[Array, " vocab"]


class TokenHistory(NamedTuple):
    """Each slot's token counts and logit biases, kept only for requests that use them."""

    counts: Int[Array, "slots vocab"]  # twice the count in the output, plus one if in the prompt
    biases: Float[Array, "slots vocab"]


def apply_penalties(
    logits: Logits,
    history: TokenHistory,
    slot: Array,
    drafts: Int[Array, " drafts"],
    settings: SamplingSettings,
) -> Logits:
    """Apply the logit bias, and then the repetition, frequency and presence penalties.

    `drafts` are the draft tokens before this row in the same step, which the history does not count
    yet.
    """
    counts = history.counts.at[slot].get(mode="clip")
    for draft in drafts:
        counts += 2 * (jnp.arange(len(logits)) == draft)
    output_counts = counts // 2
    repetition = settings.repetition_penalty
    adjusted = logits + history.biases.at[slot].get(mode="clip")
    penalized = jnp.where(adjusted > 0, adjusted / repetition, adjusted * repetition)
    adjusted = jnp.where(counts > 0, penalized, adjusted)
    adjusted -= settings.frequency_penalty * output_counts + settings.presence_penalty * (
        output_counts > 0
    )
    return jnp.clip(adjusted, -LARGEST, LARGEST)


def count_tokens(
    history: TokenHistory, slots: Array, token_ids: Array, slots_are_unique: bool
) -> TokenHistory:
    """Add each token to its slot's output counts. A slot past the end is ignored."""
    entries = history.counts.at[slots, token_ids]
    return history._replace(counts=entries.add(2, mode="drop", unique_indices=slots_are_unique))


def reset_slot(history: TokenHistory, slot: Array, counts: Array, biases: Array) -> TokenHistory:
    return TokenHistory(history.counts.at[slot].set(counts), history.biases.at[slot].set(biases))


def ban(logits: Logits, banned: UInt8[Array, " vocab/8"]) -> Logits:
    """Set banned tokens to -inf. `banned` has a bit for each token, in `numpy.packbits` order."""
    return jnp.where(jnp.unpackbits(banned, count=len(logits)), -jnp.inf, logits)
