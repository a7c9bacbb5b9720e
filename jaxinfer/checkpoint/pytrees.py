"""Reads the weights that a program passes in, as a pytree or as a Flax NNX state or module."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxinfer.checkpoint.adapters.peft_files import PeftAdapter
from jaxinfer.checkpoint.lora_variables import BaseWeight, is_lora_variable, to_peft
from jaxinfer.checkpoint.parts import dense_source, partial_source, ways_to_store
from jaxinfer.checkpoint.sources import (
    DenseSource,
    StoredTensor,
    WeightSources,
    dotted_path,
    in_native_layout,
    tensors_by_name,
)
from jaxinfer.checkpoint.transformers_layout import index_by_name, settle_tied_head
from jaxinfer.model.family import Family
from jaxinfer.model.spec import ModelSpec


def split_adapter(tree: Any) -> tuple[Any | None, PeftAdapter | None]:
    """Returns the rest of the tree, if there is any, and the LoRA adapter of a `Decoder`.

    The frozen weights under an adapter are left out, since the engine has them already.
    """
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, nnx.Variable))
    variables = [leaf for _, leaf in leaves if is_lora_variable(leaf)]
    if not variables:
        return tree, None
    rest = {
        dotted_path(path): leaf
        for path, leaf in leaves
        if not (is_lora_variable(leaf) or isinstance(leaf, BaseWeight))
    }
    return rest or None, to_peft(variables)


def read_pytree(tree: Any, spec: ModelSpec, family: Family, meshes: list[Mesh]) -> WeightSources:
    """Matches the tree's arrays to weights, by jaxinfer's native names or by transformers'.

    The result has only those weights that the tree touches.
    """
    stored = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        # NNX keeps each array in a variable's `value`, and `Decoder` keeps them all in `weights`.
        name = dotted_path(path).removeprefix("weights.").removesuffix(".value")
        if not isinstance(leaf, jax.Array | np.ndarray):
            kind = f"{type(leaf).__module__}.{type(leaf).__name__}"
            raise ValueError(f"{name or 'the weights'} should be JAX or NumPy arrays, not {kind}")
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ValueError(f"{name} has been deleted or donated")
        if name.startswith("lora."):
            raise ValueError(
                f"{name} is a plain array, which lacks the adapter's alpha; pass "
                "nnx.state(policy, nnx.LoRAParam)"
            )
        if not name:
            raise ValueError("a lone array names no weight; pass a dict from names to arrays")
        if name in stored:
            raise ValueError(f"the weights have {name} twice")
        stored[name] = StoredTensor(name, leaf.shape, leaf.dtype.name, _reader(name, leaf, meshes))
    if spec.tied_head and "head" in stored:
        raise ValueError("this model ties its head to the embedding; give `embedding` alone")
    if stored.keys() & tensors_by_name(spec).keys():
        return in_native_layout(stored, spec, needs_all=False)
    sources = _by_transformers_names(stored.values(), spec, family)
    if not sources:
        raise ValueError("the weights hold no array that the model uses")
    return WeightSources(spec, sources)


def _by_transformers_names(
    tensors: Iterable[StoredTensor], spec: ModelSpec, family: Family
) -> dict[str, DenseSource]:
    stored = index_by_name(tensors, spec, family)
    # As in torch, either name of a tied matrix sets both the head and the embedding.
    settled, family = settle_tied_head(stored, spec, family)
    if settled != spec:
        raise ValueError("lm_head.weight differs from the embedding, but this model ties them")

    sources: dict[str, DenseSource] = {}
    used: set[str] = set()
    for name, tensor in tensors_by_name(spec).items():
        ways = ways_to_store(name, tensor, spec, family)
        touched = [(way, given) for way in ways if (given := stored.keys() & way.names)]
        if not touched:
            continue
        parts, given = touched[0]
        if overlapping := [part for _, others in touched[1:] for part in others - given]:
            first = stored[min(given)].name
            second = stored[min(overlapping)].name
            raise ValueError(f"{first} and {second} store one weight in two ways; use one of them")
        if len(given) == len(parts.names):
            sources[name] = dense_source(parts, [stored[part] for part in parts.names], tensor)
        else:
            sources[name] = partial_source(parts, stored, tensor)
        used |= given
    if unknown := stored.keys() - used:
        raise ValueError(f"the model has no array called {stored[min(unknown)].name}")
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
