"""Normalization of float32 activations."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import LayerNorm
from pallas_kernels import sum_rows


@jax.named_scope("norm")
def norm(spec: ModelSpec, weight: Array | LayerNorm | None, x: Array) -> Array:
    """Without a weight, the model has no norm in this place."""
    if weight is None:
        return x
    if isinstance(weight, LayerNorm):
        mean = sum_rows(x, spec.batch_invariant) / x.shape[-1]
        return unit_rms(spec, x - mean) * weight.weight + weight.bias
    return unit_rms(spec, x) * (weight.astype(jnp.float32) + spec.norm_offset)


def unit_rms(spec: ModelSpec, x: Array, epsilon: float | None = None) -> Array:
    """RMSNorm without a weight. By default it has the model's epsilon."""
    mean_square = sum_rows(x * x, spec.batch_invariant) / x.shape[-1]
    return x * lax.rsqrt(mean_square + (spec.norm_epsilon if epsilon is None else epsilon))
