"""Applying a function of one row of logits to a batch."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from pallas_kernels import for_cpu


def by_row(function: Callable[..., Any], *arrays: Any) -> Any:
    """A CPU takes the rows in turn, which keeps each in its cache and skips what a `cond` does
    not need. A GPU takes them together, and both branches, since a choice would stall the host."""
    if for_cpu():
        return lax.map(lambda row: function(*row), arrays)
    return jax.vmap(function)(*arrays)
