"""The online softmax that the XLA versions of attention share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.options import MASKED, AttentionOptions


class Softmax(NamedTuple):
    total: Array  # [..., rows, head_size] weighted values
    peak: Array  # [..., rows, 1]
    mass: Array


def empty_softmax(queries: Array) -> Softmax:
    per_row = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    return Softmax(jnp.zeros(queries.shape, jnp.float32), per_row + MASKED, per_row)


def attention_scores(
    queries: Array, keys: Array, options: AttentionOptions, matmul_dtype: DTypeLike | None = None
) -> Array:
    """[..., rows, keys] in float32: scaled and capped, but not masked."""
    scores = _product("...rd,...kd->...rk", queries, keys, matmul_dtype) * options.scale
    if options.soft_cap is None:
        return scores
    return options.soft_cap * jnp.tanh(scores / options.soft_cap)


def attend_block(
    softmax: Softmax,
    queries: Array,
    keys: Array,
    values: Array,
    visible: Array,
    written: Array,
    options: AttentionOptions,
    matmul_dtype: DTypeLike,
) -> Softmax:
    """`visible` is [..., rows, keys], and `written` is [..., keys]."""
    scores = jnp.where(visible, attention_scores(queries, keys, options, matmul_dtype), MASKED)
    # Unused slots may hold NaN, which a zero weight would not cancel.
    values = jnp.where(written[..., None], values, 0)
    peak = jnp.maximum(softmax.peak, scores.max(axis=-1, keepdims=True))
    weights, decay = jnp.exp(scores - peak), jnp.exp(softmax.peak - peak)
    total = softmax.total * decay + _product("...rk,...kd->...rd", weights, values, matmul_dtype)
    return Softmax(total, peak, softmax.mass * decay + weights.sum(axis=-1, keepdims=True))


def normalized(softmax: Softmax) -> Array:
    return softmax.total / jnp.where(softmax.mass == 0, 1, softmax.mass)


def _product(spec: str, left: Array, stored: Array, dtype: DTypeLike | None) -> Array:
    precision = "highest" if stored.dtype == jnp.float32 else None
    left, right = left.astype(dtype or stored.dtype), stored.astype(dtype or stored.dtype)
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type="float32")
