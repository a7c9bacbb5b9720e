"""Small helpers that several operations share."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Integers = TypeVar("Integers", int, Array)


def cdiv(dividend: Integers, divisor: Integers | int) -> Integers:
    """Divide and round up, as `pl.cdiv` does. The XLA versions use this and never load Pallas."""
    return (dividend + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def max_tiles(max_total: int, num_groups: int, tile_size: int) -> int:
    """Return the most tiles that groups of items can take: each one's last may hold one item."""
    return (max_total + num_groups * (tile_size - 1)) // tile_size


def with_columns(array: Array, num_columns: int | None) -> jax.ShapeDtypeStruct:
    """Return the array's type with another size for its last axis, or the same for None."""
    return jax.ShapeDtypeStruct((*array.shape[:-1], num_columns or array.shape[-1]), array.dtype)


def zeros_after(source: Array, like: jax.ShapeDtypeStruct | None = None) -> Array:
    """Return zeros shaped like `source` (or `like`) that XLA cannot create before `source`.

    Plain zeros depend on nothing, so on a GPU JAX 0.11 allocates those of every layer at the start
    of a step.
    """
    template = source if like is None else like
    _, zero = lax.optimization_barrier((source, jnp.zeros((), template.dtype)))
    return jnp.broadcast_to(zero, template.shape)
