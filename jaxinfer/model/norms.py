"""Normalization of float32 activations."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxinfer.model.spec import ModelSpec


@jax.named_scope("norm")
def rms_norm(spec: ModelSpec, weight: Array | None, x: Array) -> Array:
    """Without a weight, the model has no norm in this place."""
    if weight is None:
        return x
    scale = lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + spec.norm_epsilon)
    return x * scale * (weight.astype(jnp.float32) + spec.norm_offset)
