"""Gives a data-parallel replica the weights of another, from device to device."""

import dataclasses
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxinfer.model.linear import PackedWeight
from jaxinfer.model.weights import Weights


def copy_to_mesh(weights: Weights, mesh: Mesh) -> Weights:
    """Both meshes have one shape, and are on this host."""

    def copy_array(array: Any) -> jax.Array:
        return jax.device_put(array, NamedSharding(mesh, array.sharding.spec))

    def copy(weight: Any) -> Any:
        copied = jax.tree.map(copy_array, weight)
        if isinstance(weight, PackedWeight) and weight.mesh is not None:
            return dataclasses.replace(copied, mesh=mesh)
        return copied

    return jax.tree.map(copy, weights, is_leaf=lambda node: isinstance(node, PackedWeight))
