"""Compile-time options, shared by every version of an operation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

# "interpret" runs the Mosaic GPU kernels on a CPU.
Backend = Literal["xla", "mosaic", "interpret"]

# An elementwise function of the first and the second half of a matmul's outputs, such as SwiGLU.
Gate = Callable[[Array, Array], Array]

# The score of a masked key. It is finite, so that a row with no visible key yields no NaN.
MASKED = -1e30


@dataclass(frozen=True)
class AttentionOptions:
    """The static parameters of attention.

    Query i sees key j when `i - window < j <= i`. The score is `scale * q.k`, or with a soft cap,
    `soft_cap * tanh(scale * q.k / soft_cap)`.
    """

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    # Batch invariance: a query's sums run in one order in prefill and decode, in any batch.
    batch_invariant: bool = False
    # In a latent cache (MLA), the values are the first `value_size` columns of the keys.
    value_size: int | None = None
    # Whether the caller compiles for a CPU with `REORDERED_SUMS`, which allows faster loops.
    reorders_sums: bool = False


def is_visible(distance: Array, window: int | None) -> Array:
    """Whether a query sees the key that lies this far before it."""
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def why_no_kernels_for(dtype: DTypeLike) -> str | None:
    """Return why no kernel can run with this dtype and JAX version, or None if they can."""
    if jax.__version_info__ < (0, 11, 2):
        return f"the kernels need JAX 0.11.2 or later (Python 3.12), and this is {jax.__version__}"
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the kernels take bfloat16 or float16, not {jnp.dtype(dtype).name}"
    return None
