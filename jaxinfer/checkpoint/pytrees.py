"""Weights that a program hands over: a pytree, or a Flax NNX state or module."""

from typing import Any

import jax
import numpy as np

from jaxinfer.checkpoint.sources import Stored, WeightSources, dotted, in_own_layout
from jaxinfer.checkpoint.transformers_layout import in_transformers_layout
from jaxinfer.model.spec import ModelSpec


def read_pytree(tree: Any, spec: ModelSpec) -> WeightSources:
    """Takes our names and shapes, or those of a transformers checkpoint."""
    stored = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        # NNX keeps each array in a variable's `value`, and `Decoder` keeps them all in `weights`.
        name = dotted(path).removeprefix("weights.").removesuffix(".value")
        if not isinstance(leaf, jax.Array | np.ndarray):
            kind = f"{type(leaf).__module__}.{type(leaf).__name__}"
            raise ValueError(f"{name or 'the weights'} should be JAX or NumPy arrays, not {kind}")
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ValueError(f"{name} has been deleted or donated")
        stored[name] = Stored(name, leaf.shape, leaf.dtype.name, lambda leaf=leaf: leaf)  # type: ignore[misc]
    if not any(".self_attn." in name for name in stored):
        return in_own_layout(stored, spec)
    sources = in_transformers_layout(stored.values(), spec)
    if sources.spec != spec:
        raise ValueError("lm_head.weight differs from the embedding, but this model ties them")
    return sources
