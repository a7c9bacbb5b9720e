"""What every version of an operation is told at compile time."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

# "interpret" runs the Mosaic GPU kernels on a CPU.
Backend = Literal["xla", "mosaic", "interpret"]

# Finite, so that a row with no visible key in a block yields no NaN.
MASKED = -1e30


@dataclass(frozen=True)
class AttentionOptions:
    """Query i sees key j when i - window < j <= i, with score cap * tanh(scale * q.k / cap)."""

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    # One order of sums for a query, in prefill and in decode, whatever is attended with it.
    invariant: bool = False


def is_visible(distance: Array, window: int | None) -> Array:
    """Whether a query sees the key that lies this far before it."""
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def why_no_kernels_for(dtype: DTypeLike) -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return f"the kernels need JAX 0.11.2 or later (Python 3.12), and this is {jax.__version__}"
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the kernels take bfloat16 or float16, not {jnp.dtype(dtype).name}"
    return None
