"""Attention sinks: a logit for each head that joins the softmax's denominator and has no value.

A sink only scales a row's finished output. So whichever kernel writes that output applies it, and
it counts once however the keys were split.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import fma
from pallas_kernels.gpu.layouts import broadcast_rows
from pallas_kernels.gpu.softmax import LOG2_E


def share_of_keys(sinks: Array, lse: Array, layout: Any) -> Array:
    """Return the probability that a sink leaves to keys whose base-2 logsumexp is `lse`."""
    # The explicit FMA gives the attention kernel and the merge kernel the same bits.
    return 1 / (1 + jnp.exp2(fma.multiply_add(sinks, LOG2_E, -lse, layout)))


def apply_sinks(pieces: list[Array], lse: Array, sinks: Array) -> list[Array]:
    """Scale a consumer's output. `lse` and `sinks` have an entry for each of its rows."""
    share = share_of_keys(sinks, lse, plgpu.Layout.WGMMA.reduce(1))
    return [piece * broadcast_rows(share, piece) for piece in pieces]
