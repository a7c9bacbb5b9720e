"""IBM's MLP speculator: a small stage for each draft, fed by the target's last hidden state."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxinfer.model.matmul import matmul

EPSILON = 1e-6


@dataclass(frozen=True)
class SpeculatorSpec:
    vocab_size: int
    hidden_size: int  # The target's.
    inner: int
    stages: int
    tied: bool
    scales_input: bool

    def place_of(self, field: str, stage: int) -> int:
        """Tied stages share their arrays, except that the first has a projection of its own."""
        return min(stage, field == "projections") if self.tied else stage


@struct.dataclass
class Speculator:
    embeddings: tuple[Float[Array, "vocab inner"], ...]
    projections: tuple[Float[Array, "inner inputs"], ...]
    gains: tuple[Float[Array, " inner"], ...]
    biases: tuple[Float[Array, " inner"], ...]
    heads: tuple[Float[Array, "vocab inner"], ...]


def speculate(
    spec: SpeculatorSpec,
    count: int,
    weights: Speculator,
    state: Float[Array, "rows hidden"],
    tokens: Int[Array, " rows"],
) -> tuple[Int[Array, "rows count"], Float[Array, "rows count vocab"]]:
    """`tokens` were chosen from `state`. Returns the likeliest drafts, and their logits."""
    # Trained so that after all stages, half of the state's variance is still the target's.
    kept = 0.5 ** (0.5 / spec.stages)
    token_share = math.sqrt((1 - kept**2) * spec.inner / 2) / kept
    if spec.scales_input:
        state = _normalized(state) / math.sqrt(2)
    drafts, all_logits = [], []
    for stage in range(count):

        def own(field: str, stage: int = stage) -> Any:
            return getattr(weights, field)[spec.place_of(field, stage)]

        embedded = own("embeddings")[tokens].astype(jnp.float32)
        mixed = matmul(state, own("projections"), (1,), (1,)) + token_share * embedded
        state = jax.nn.gelu(_normalized(mixed) * own("gains") + own("biases"), approximate=False)
        logits = matmul(state, own("heads"), (1,), (1,))[:, : spec.vocab_size]
        tokens = jnp.argmax(logits, axis=1)
        drafts.append(tokens)
        all_logits.append(logits)
    return jnp.stack(drafts, axis=1), jnp.stack(all_logits, axis=1)


def _normalized(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + EPSILON)
