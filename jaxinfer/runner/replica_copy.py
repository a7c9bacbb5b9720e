"""Reads a checkpoint once, and gives further data-parallel replicas copies of its weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxinfer.model.linear import PackedWeight
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Weights
from jaxinfer.runner.devices import hosts_of


class ReplicaLoader:
    """Loads one model onto meshes of one shape. It holds the first weights until it is dropped."""

    def __init__(self, read: Callable[[Mesh], tuple[ModelSpec, Weights]]) -> None:
        self._read = read
        self._original: tuple[ModelSpec, Weights] | None = None

    def load(self, mesh: Mesh) -> tuple[ModelSpec, Weights]:
        # Of a replica that spans hosts, each host has only its own shards.
        if hosts_of(mesh) != [jax.process_index()]:
            return self._read(mesh)
        if self._original is None:
            self._original = self._read(mesh)
            return self._original
        spec, weights = self._original
        return spec, _copy_to_mesh(weights, mesh)


def _copy_to_mesh(weights: Weights, mesh: Mesh) -> Weights:
    def copy_array(array: Any) -> jax.Array:
        return jax.device_put(array, NamedSharding(mesh, array.sharding.spec))

    def copy(weight: Any) -> Any:
        copied = jax.tree.map(copy_array, weight)
        if isinstance(weight, PackedWeight) and weight.mesh is not None:
            return dataclasses.replace(copied, mesh=mesh)
        return copied

    return jax.tree.map(copy, weights, is_leaf=lambda node: isinstance(node, PackedWeight))
