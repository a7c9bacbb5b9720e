"""One step of the left fold over segments that defines batch-invariant attention.

The running result has the form of a segment's: a normalized output and its base-2 logsumexp. So the
attention kernel can fold a tile's first segments, and the merge kernel can go on from there. Both
call these functions, which leave the compilers no choice in rounding.

A segment that a row cannot see has a finite output and a hugely negative logsumexp. Its weight is
then exactly 0 and the other's is exactly 1, whether it comes before or after those that it sees.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.gpu import fma


def fold_lse(running_lse: Array, lse: Array) -> tuple[Array, Array, Array]:
    """Return the joint logsumexp, and the weights of the running output and of the segment's."""
    larger = jnp.maximum(running_lse, lse)
    ratio = jnp.exp2(jnp.minimum(running_lse, lse) - larger)
    total = 1 + ratio
    # The GPU's reciprocal and log2 are approximate, and nothing promises that they are exact at 1.
    major = jnp.where(total == 1, total, 1 / total)
    minor = ratio * major
    is_running_larger = running_lse >= lse
    return (
        jnp.where(total == 1, larger, larger + jnp.log2(total)),
        jnp.where(is_running_larger, major, minor),
        jnp.where(is_running_larger, minor, major),
    )


def fold_output(
    running: Array, running_weight: Array, output: Array, weight: Array, layout: Any
) -> Array:
    return fma.multiply_add(running, running_weight, output * weight, layout)
