"""Log probabilities, from the raw logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxinfer.config import MAX_LOGPROBS
from jaxinfer.sampling.penalties import Logits
from jaxinfer.sampling.rows import by_row


class Scores(NamedTuple):
    tokens: Array
    logprobs: Array
    ranks: Array
    finite: Array  # whether all of the row's logits are
    log_total: Array


def score(logits: Logits, tokens: Int[Array, " rows"]) -> Scores:
    def one(row: Array, token: Array) -> Scores:
        chosen, log_total = row.at[token].get(mode="clip"), jax.nn.logsumexp(row)
        rank = (row > chosen).sum() + 1
        return Scores(token, chosen - log_total, rank, jnp.isfinite(row).all(), log_total)

    return by_row(one, logits, tokens)


def likeliest(logits: Logits, log_total: Array) -> tuple[Array, Array]:
    values, tokens = lax.top_k(logits, min(MAX_LOGPROBS, logits.shape[1]))
    return tokens, values - log_total[:, None]
