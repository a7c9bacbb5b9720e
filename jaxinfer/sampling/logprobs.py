"""Log probabilities, from the raw logits. Each result is one array, and so one download."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.config.sampling import MAX_LOGPROBS
from jaxinfer.sampling.rows import by_row
from jaxinfer.scheduler.batch import NOT_FINITE

Logits = Float[Array, "rows vocab"]
# Token ids, the bits of their logprobs, their ranks, and the bits of each row's logsumexp.
Scores = Int[Array, "4 rows"]
# Token ids, and the bits of their logprobs.
TopLogprobs = Int[Array, "2 rows count"]


def score(logits: Logits, token_ids: Int[Array, " rows"], finite: Bool[Array, " rows"]) -> Scores:
    """`finite` says whether the hidden states were, since a cap on the logits can hide that."""

    def score_row(row: Array, token: Array, finite: Array) -> Array:
        chosen = row.at[token].get(mode="clip")
        log_total = jax.nn.logsumexp(row)
        rank = (row > chosen).sum() + 1
        token = jnp.where(finite & jnp.isfinite(row).all(), token, NOT_FINITE)
        # Another host reads these as JSON, which has no NaN.
        logprob = jnp.where(token == NOT_FINITE, 0, chosen - log_total)
        return jnp.stack([token, _bits(logprob), rank, _bits(log_total)])

    # The barrier keeps these sums from fusing with other work, so that they round alike in every
    # program that holds them.
    return by_row(score_row, *lax.optimization_barrier((logits, token_ids)), finite).T


def top_logprobs(logits: Logits, scores: Scores) -> TopLogprobs:
    values, token_ids = lax.top_k(logits, min(MAX_LOGPROBS, logits.shape[1]))
    log_total = lax.bitcast_convert_type(scores[3], jnp.float32)
    values = jnp.where(scores[0, :, None] == NOT_FINITE, 0, values - log_total[:, None])
    return jnp.stack([token_ids, _bits(values)])


def _bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, jnp.int32)
