"""IBM's MLP speculator: a small stage for each draft, fed by the target's last hidden state."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxinfer.model.matmul import matmul

EPSILON = 1e-6


@dataclass(frozen=True)
class SpeculatorSpec:
    """The sizes and options in a speculator's config.json."""

    vocab_size: int
    hidden_size: int  # The target's hidden size.
    intermediate_size: int
    stages: int  # The most drafts that it can make.
    tied: bool
    scales_input: bool

    def weight_index(self, field: str, stage: int) -> int:
        """Returns which array a stage uses, among those in one field of `SpeculatorWeights`."""
        if not self.tied:
            return stage
        # Tied stages share their arrays, except for the first projection, whose input is the
        # target's hidden state.
        return 1 if field == "projections" and stage > 0 else 0


@struct.dataclass
class SpeculatorWeights:
    """Each field has an array for each stage, or fewer if the stages are tied."""

    embeddings: tuple[Float[Array, "vocab intermediate"], ...]
    projections: tuple[Float[Array, "intermediate inputs"], ...]
    norm_scales: tuple[Float[Array, " intermediate"], ...]
    norm_biases: tuple[Float[Array, " intermediate"], ...]
    heads: tuple[Float[Array, "vocab intermediate"], ...]


def speculate(
    spec: SpeculatorSpec,
    num_drafts: int,
    weights: SpeculatorWeights,
    state: Float[Array, "rows hidden"],
    token_ids: Int[Array, " rows"],
) -> tuple[Int[Array, "rows drafts"], Float[Array, "rows drafts vocab"]]:
    """Returns greedy drafts and their logits. The target sampled `token_ids` from `state`."""

    def weight(field: str, stage: int) -> Array:
        return getattr(weights, field)[spec.weight_index(field, stage)]

    # It was trained so that after all stages, half of the state's variance is still the target's.
    state_weight = 0.5 ** (0.5 / spec.stages)
    embedding_weight = math.sqrt((1 - state_weight**2) * spec.intermediate_size / 2) / state_weight
    if spec.scales_input:
        state = _rms_norm(state) / math.sqrt(2)
    drafts = []
    all_logits = []
    for stage in range(num_drafts):
        embedded = weight("embeddings", stage)[token_ids].astype(jnp.float32)
        projected = matmul(state, weight("projections", stage), (1,), (1,))
        state = _rms_norm(projected + embedding_weight * embedded)
        state = state * weight("norm_scales", stage) + weight("norm_biases", stage)
        state = jax.nn.gelu(state, approximate=False)
        logits = matmul(state, weight("heads", stage), (1,), (1,))[:, : spec.vocab_size]
        token_ids = jnp.argmax(logits, axis=1)
        drafts.append(token_ids)
        all_logits.append(logits)
    return jnp.stack(drafts, axis=1), jnp.stack(all_logits, axis=1)


def _rms_norm(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + EPSILON)
