"""The scales of an FP8 cache. They are applied outside the kernels, which see only the codes.

Without an FP8 cache, each function returns what it was given.
"""

import jax.numpy as jnp

from jaxinfer.model.cache import Fp8Scales
from jaxinfer.model.mixers.attention import Heads


def scale_entries(
    scales: Fp8Scales | None, keys: Heads, values: Heads | None
) -> tuple[Heads, Heads | None]:
    """Returns the keys and values to round."""
    if not scales or values is None:
        return keys, values
    return keys.astype(jnp.float32) / scales.keys, values.astype(jnp.float32) / scales.values


def scale_queries(
    scales: Fp8Scales | None, queries: Heads, keys: Heads | None, values: Heads | None
) -> Heads:
    """Returns queries whose logits with the stored keys are the true ones."""
    if not scales:
        return queries
    if keys is not None and values is not None:
        # Rounding clips an infinity, and attention reads FP8's NaN as a number. The token's
        # queries must then show the fault.
        is_finite = (jnp.isfinite(keys) & jnp.isfinite(values)).all(axis=(1, 2), keepdims=True)
        queries = jnp.where(is_finite, queries, jnp.nan)
    return _times(queries, scales.keys)


def scale_output(scales: Fp8Scales | None, output: Heads) -> Heads:
    return _times(output, scales.values) if scales else output


def _times(heads: Heads, scale: float) -> Heads:
    return heads if scale == 1 else (heads.astype(jnp.float32) * scale).astype(heads.dtype)
