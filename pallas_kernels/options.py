"""What every version of attention is told at compile time."""

from dataclasses import dataclass
from typing import Literal

from jax import Array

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
