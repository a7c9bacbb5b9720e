"""Log probabilities, from the raw logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxinfer.config import MAX_LOGPROBS
from jaxinfer.sampling.penalties import Logits


class Scores(NamedTuple):
    tokens: Array
    logprobs: Array
    ranks: Array
    finite: Array  # whether all of the row's logits are
    log_total: Array


def score(logits: Logits, tokens: Int[Array, " rows"]) -> Scores:
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=1, mode="clip")
    log_total = jax.nn.logsumexp(logits, axis=1)
    ranks = (logits > chosen).sum(axis=1) + 1
    return Scores(tokens, chosen[:, 0] - log_total, ranks, jnp.isfinite(logits).all(1), log_total)


def likeliest(logits: Logits, log_total: Array) -> tuple[Array, Array]:
    values, tokens = lax.top_k(logits, min(MAX_LOGPROBS, logits.shape[1]))
    return tokens, values - log_total[:, None]
