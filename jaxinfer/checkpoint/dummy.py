"""Random weights, made on the devices. They are the same on any mesh."""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinfer.checkpoint.sources import build_weights
from jaxinfer.model.sharding import sharding, spread
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor, Weights


def dummy_weights(spec: ModelSpec, mesh: Mesh) -> Weights:
    @functools.cache
    def maker(tensor: Tensor, is_norm: bool) -> Any:
        def make(seed: jax.Array) -> jax.Array:
            if is_norm:
                return jnp.full(tensor.shape, 1 - spec.norm_offset, spec.dtype)
            bound = spec.width**-0.5  # keeps activations in range at any depth
            values = jax.random.uniform(
                jax.random.key(seed), tensor.shape, "float32", -bound, bound
            )
            return spread(values.astype(spec.dtype), tensor.axes, spec, mesh.size)

        return jax.jit(make, out_shardings=sharding(mesh, *tensor.axes))

    def make_named(name: str, tensor: Tensor) -> jax.Array:
        return maker(tensor, name.endswith("norm"))(np.uint32(zlib.crc32(name.encode())))

    return build_weights(spec, make_named)
