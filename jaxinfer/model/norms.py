"""Normalization of float32 activations."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxinfer.model.spec import ModelSpec
from pallas_kernels import sum_rows


@jax.named_scope("norm")
def rms_norm(spec: ModelSpec, weight: Array | None, x: Array) -> Array:
    """Without a weight, the model has no norm in this place."""
    if weight is None:
        return x
    mean_square = sum_rows(x * x, spec.batch_invariant) / x.shape[-1]
    scale = lax.rsqrt(mean_square + spec.norm_epsilon)
    return x * scale * (weight.astype(jnp.float32) + spec.norm_offset)
