"""Reads the weights that a program passes in, as a pytree or as a Flax NNX state or module."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxinfer.checkpoint.sources import StoredTensor, WeightSources, dotted_path, in_native_layout
from jaxinfer.checkpoint.transformers_layout import in_transformers_layout
from jaxinfer.model.family import Family
from jaxinfer.model.spec import ModelSpec

_ONLY_IN_TRANSFORMERS = re.compile(r"\.(self_attn|mlp)\.")


def read_pytree(tree: Any, spec: ModelSpec, family: Family, meshes: list[Mesh]) -> WeightSources:
    """Matches the tree's arrays to the weights, by jaxinfer's native names or by transformers'."""
    stored = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        # NNX keeps each array in a variable's `value`, and `Decoder` keeps them all in `weights`.
        name = dotted_path(path).removeprefix("weights.").removesuffix(".value")
        if not isinstance(leaf, jax.Array | np.ndarray):
            kind = f"{type(leaf).__module__}.{type(leaf).__name__}"
            raise ValueError(f"{name or 'the weights'} should be JAX or NumPy arrays, not {kind}")
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ValueError(f"{name} has been deleted or donated")
        stored[name] = StoredTensor(name, leaf.shape, leaf.dtype.name, _reader(name, leaf, meshes))
    if not any(_ONLY_IN_TRANSFORMERS.search(name) for name in stored):
        return in_native_layout(stored, spec)
    sources = in_transformers_layout(stored.values(), spec, family)
    if sources.spec != spec:
        raise ValueError("lm_head.weight differs from the embedding, but this model ties them")
    return sources


def _reader(name: str, array: Any, meshes: list[Mesh]) -> Callable[[], Any]:
    """Returns a function that gives the array in a form that this host can place on the meshes."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return lambda: array
    if array.is_fully_replicated:
        return lambda: np.asarray(array)
    if any(set(mesh.devices.flat) != array.sharding.device_set for mesh in meshes):
        raise ValueError(
            f"{name} is sharded across hosts, which needs one replica on the same devices; "
            "gather it first, with jax.experimental.multihost_utils.process_allgather"
        )
    return lambda: array
