"""Putting weights on a mesh one array at a time, so that the host never holds the model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinfer.model.sharding import sharding, spread
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor, Weights, describe_weights


def build_weights(spec: ModelSpec, make: Callable[[str, Tensor], Any]) -> Weights:
    """Calls `make` with each array's dotted name, such as layers.0.attention.qkv.weight."""
    return jax.tree.map_with_path(
        lambda path, tensor: make(dotted(path), tensor), describe_weights(spec)
    )


def dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def place(
    array: np.ndarray, stored_axes: tuple[str, ...], tensor: Tensor, spec: ModelSpec, mesh: Mesh
) -> jax.Array:
    """Sends each device its shard. The device transposes it, far faster than NumPy would."""
    array = spread(array, stored_axes, spec, mesh.size)
    stored = jax.make_array_from_callback(
        array.shape, sharding(mesh, *stored_axes), lambda index: array[index]
    )
    order = tuple(stored_axes.index(axis) for axis in tensor.axes)
    # Waiting bounds how many unconverted arrays are alive at once.
    return _converter(order, spec.dtype, sharding(mesh, *tensor.axes))(stored).block_until_ready()


@functools.cache
def _converter(order: tuple[int, ...], dtype: str, target: jax.NamedSharding) -> Any:
    return jax.jit(lambda x: jnp.transpose(x, order).astype(dtype), out_shardings=target)
