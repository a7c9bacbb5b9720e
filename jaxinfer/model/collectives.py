"""Adding up the partial results of a replica's devices, inside a `shard_map`."""

import functools
import operator

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxinfer.model.sharding import MODEL_AXIS


def all_reduce(partial_sums: Array, dtype: str, batch_invariant: bool) -> Array:
    """The devices send each other `dtype`. It returns float32."""
    sent = partial_sums.astype(dtype)
    num_devices = lax.axis_size(MODEL_AXIS)
    if not batch_invariant or num_devices <= 2:  # Two terms have only one sum.
        return lax.psum(sent, MODEL_AXIS).astype(jnp.float32)
    # NCCL's order depends on an element's place and on the message's size. Here each device adds
    # one slice in the order of the devices, which moves as many bytes as a ring does.
    slices = jnp.pad(sent.ravel(), (0, -sent.size % num_devices)).reshape(num_devices, -1)
    received = lax.all_to_all(slices, MODEL_AXIS, 0, 0).astype(jnp.float32)
    total = functools.reduce(operator.add, received).astype(dtype)
    gathered = lax.all_gather(total, MODEL_AXIS, tiled=True)
    return gathered[: sent.size].reshape(sent.shape).astype(jnp.float32)
