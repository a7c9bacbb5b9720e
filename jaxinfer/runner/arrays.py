"""Making arrays on a mesh, and counting their bytes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def zeros(description: Any) -> Any:
    """Fills a tree of `ShapeDtypeStruct`s with zeros, made on their devices."""
    arrays, structure = jax.tree.flatten(description)
    return jax.tree.unflatten(structure, _zeros_maker(tuple(arrays))())


@functools.lru_cache(maxsize=64)
def _zeros_maker(arrays: tuple[jax.ShapeDtypeStruct, ...]) -> Callable[[], list[jax.Array]]:
    """One program fills them all, which on a CPU is four times as fast as one for each."""

    def fill_with_zeros() -> list[jax.Array]:
        return [jax.numpy.zeros(like.shape, like.dtype) for like in arrays]

    return jax.jit(fill_with_zeros, out_shardings=[like.sharding for like in arrays])


def upload(array: np.ndarray, where: jax.sharding.Sharding) -> jax.Array:
    """Every host has the whole array, so they need not compare theirs, as `device_put` would."""
    return jax.make_array_from_callback(array.shape, where, lambda index: array[index])


def bytes_per_device(tree: Any) -> int:
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(tree)
    )
