"""The online softmax that the XLA versions of attention share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels import attention_loops
from pallas_kernels.options import MASKED, AttentionOptions


class SoftmaxState(NamedTuple):
    """The running state of an online softmax, as in FlashAttention."""

    acc: Array  # [..., rows, value_size], the weighted sum of values, not yet normalized
    row_max: Array  # [..., rows, 1]
    row_sum: Array  # [..., rows, 1]


def init_softmax(
    queries: Array, options: AttentionOptions, sinks: Array | None = None
) -> SoftmaxState:
    """Return the state before any key. `sinks` must broadcast to [..., rows, 1].

    A sink is a score with no value, so a row that has one starts as if it had seen such a key.
    """
    *rows, head_size = queries.shape
    acc = jnp.zeros((*rows, options.value_size or head_size), jnp.float32)
    row_zeros = jnp.zeros((*rows, 1), jnp.float32)
    if sinks is None:
        return SoftmaxState(acc, row_zeros + MASKED, row_zeros)
    return SoftmaxState(acc, row_zeros + sinks, row_zeros + 1)


def attention_scores(
    queries: Array, keys: Array, options: AttentionOptions, matmul_dtype: DTypeLike | None = None
) -> Array:
    """Return float32 scores, [..., rows, keys], that are scaled and capped but not masked."""
    if _suits_loops(queries, options):
        scores = attention_loops.score_keys(queries, keys) * options.scale
    else:
        scores = _einsum("...rd,...kd->...rk", queries, keys, matmul_dtype) * options.scale
    if options.soft_cap is None:
        return scores
    return options.soft_cap * jnp.tanh(scores / options.soft_cap)


def attend_block(
    softmax: SoftmaxState,
    queries: Array,
    keys: Array,
    values: Array,
    visible: Array,
    written: Array,
    options: AttentionOptions,
    matmul_dtype: DTypeLike,
) -> SoftmaxState:
    """Update the online softmax with one block of keys and values.

    `visible` is the attention mask, [..., rows, keys]. `written` is [..., keys], and marks the
    slots that hold a token.
    """
    scores = jnp.where(visible, attention_scores(queries, keys, options, matmul_dtype), MASKED)
    row_max = jnp.maximum(softmax.row_max, scores.max(axis=-1, keepdims=True))
    probs = jnp.exp(scores - row_max)
    rescale = jnp.exp(softmax.row_max - row_max)
    # Unused slots may hold NaN, which a zero weight would not cancel.
    if _suits_loops(queries, options):
        weighted = attention_loops.weigh_values(probs, values, written)
    else:
        values = jnp.where(written[..., None], values, 0)
        weighted = _einsum("...rk,...kd->...rd", probs, values, matmul_dtype)
    acc = softmax.acc * rescale + weighted
    return SoftmaxState(acc, row_max, softmax.row_sum * rescale + probs.sum(axis=-1, keepdims=True))


def normalize(softmax: SoftmaxState) -> Array:
    """Return the attention output. A row that visited no block gives zeros."""
    return softmax.acc / jnp.where(softmax.row_sum == 0, 1, softmax.row_sum)


def _suits_loops(queries: Array, options: AttentionOptions) -> bool:
    return options.reorders_sums and queries.shape[-2] <= attention_loops.MAX_ROWS


def _einsum(subscripts: str, left: Array, cached: Array, dtype: DTypeLike | None) -> Array:
    """Multiply in `dtype`, by default that of the KV cache, and accumulate in float32."""
    precision = "highest" if cached.dtype == jnp.float32 else None
    left = left.astype(dtype or cached.dtype)
    right = cached.astype(dtype or cached.dtype)
    return jnp.einsum(
        subscripts, left, right, precision=precision, preferred_element_type="float32"
    )
