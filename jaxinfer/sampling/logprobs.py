"""Logprobs of rows of logits. Each result is one int32 array, and so one transfer to the host."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.config.sampling import MAX_LOGPROBS
from jaxinfer.sampling.rows import by_row
from jaxinfer.scheduler.batch import NOT_FINITE

Logits = Float[Array, "rows vocab"]
# The four rows hold token ids, their logprobs, their ranks, and the logits' logsumexp. Floats are
# stored as their bits. Where those are of processed logits, a fifth row has the raw logprobs.
Scores = Int[Array, "fields rows"]
# It stands for -inf in processed logits, so that they can be scored as finite ones are.
DROPPED = -3e38
# The two halves hold token ids, and the bits of their logprobs.
TopLogprobs = Int[Array, "2 rows count"]


def score(logits: Logits, token_ids: Int[Array, " rows"], finite: Bool[Array, " rows"]) -> Scores:
    """Return the logprob and rank of each row's token, or `NOT_FINITE` as a broken row's token.

    `finite` says whether each row's hidden state was finite, since a soft cap on the logits can
    hide that it was not.
    """

    def score_row(row: Array, token: Array, finite: Array) -> Array:
        token_logit = row.at[token].get(mode="clip")
        lse = jax.nn.logsumexp(row)
        rank = (row > token_logit).sum() + 1
        token = jnp.where(finite & jnp.isfinite(row).all(), token, NOT_FINITE)
        # Another host reads these as JSON, which has no NaN.
        logprob = jnp.where(token == NOT_FINITE, 0, token_logit - lse)
        return jnp.stack([token, _float_bits(logprob), rank, _float_bits(lse)])

    # The barrier keeps these sums from fusing with other work, so that they round alike in every
    # program that holds them.
    return by_row(score_row, *lax.optimization_barrier((logits, token_ids)), finite).T


def score_processed(raw: Scores, processed: Logits) -> tuple[Logits, Scores]:
    """Score the same tokens again, under the logits that they were sampled from."""
    token_ids, raw_logprobs = raw[:2]
    logits = jnp.maximum(processed, DROPPED)
    scores = score(logits, token_ids, token_ids != NOT_FINITE)
    return logits, jnp.concatenate([scores, raw_logprobs[None]])


def top_logprobs(logits: Logits, scores: Scores) -> TopLogprobs:
    """Return each row's `MAX_LOGPROBS` likeliest tokens, reusing the logsumexp in `scores`."""
    values, token_ids = lax.top_k(logits, min(MAX_LOGPROBS, logits.shape[1]))
    lse = lax.bitcast_convert_type(scores[3], jnp.float32)
    values = jnp.where(scores[0, :, None] == NOT_FINITE, 0, values - lse[:, None])
    return jnp.stack([token_ids, _float_bits(values)])


def _float_bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, jnp.int32)
