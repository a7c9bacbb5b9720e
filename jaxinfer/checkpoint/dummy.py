"""Random weights for `load_format="dummy"`, which are made on the devices, alike on any mesh."""

import functools
import math
import re
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinfer.checkpoint.quantized.matrices import Codes, Matrix, consecutive_groups
from jaxinfer.checkpoint.quantized.methods import Quantization, Scheme
from jaxinfer.checkpoint.quantized.packing import QuantizedSource
from jaxinfer.checkpoint.sources import build_weights
from jaxinfer.checkpoint.transformers_layout import quantized_sources
from jaxinfer.model.family import Family
from jaxinfer.model.sharding import EXPERT_AXES, INTERMEDIATE_AXES, sharding, spread
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor, Weights
from jaxinfer.utils.rounding import cdiv
from pallas_kernels import middle_code


def dummy_weights(
    spec: ModelSpec,
    family: Family,
    quantization: Quantization | None,
    mesh: Mesh,
    outputs_first: bool,
) -> Weights:
    quantized = dummy_sources(spec, family, quantization)
    make_dense = dummy_maker(spec, mesh)

    def make(name: str, tensor: Tensor) -> Any:
        if name in quantized:
            return quantized[name].place(mesh)
        return make_dense(name, tensor)

    return build_weights(spec, make, outputs_first)


def dummy_maker(spec: ModelSpec, mesh: Mesh) -> Callable[[str, Tensor], jax.Array]:
    """Returns a function that makes a dense weight, with random values seeded by its name."""

    @functools.cache
    def program_for(tensor: Tensor, is_norm: bool) -> Any:
        def make(seed: jax.Array) -> jax.Array:
            dtype = tensor.dtype or spec.dtype
            constant = 1 - spec.norm_offset if is_norm else tensor.dummy_value
            if constant is not None:
                values = jnp.full(tensor.shape, constant, dtype)
                return spread(values, tensor.axes, tensor.heads, mesh.shape)
            bound = spec.hidden_size**-0.5  # This keeps activations in range at any depth.
            # The values are drawn in one order of axes, so that they do not depend on the layout.
            axes = sorted(tensor.axes, key=_drawing_order)
            order = [tensor.axes.index(axis) for axis in axes]
            shape = [tensor.shape[axis] for axis in order]
            values = jax.random.uniform(jax.random.key(seed), shape, "float32", -bound, bound)
            values = values.transpose(np.argsort(order))
            return spread(values.astype(dtype), tensor.axes, tensor.heads, mesh.shape)

        return jax.jit(make, out_shardings=sharding(mesh, *tensor.axes))

    return lambda name, tensor: program_for(tensor, name.endswith("norm"))(_seed(name))


def dummy_sources(
    spec: ModelSpec, family: Family, quantization: Quantization | None
) -> dict[str, QuantizedSource]:
    """Returns random quantized weights for the linear layers that the settings quantize."""
    if not quantization:
        return {}

    def make_matrix(module: str, num_inputs: int, num_outputs: int) -> Matrix:
        # Mixtral's settings leave out its router as "gate", which its experts' real names lack.
        scheme = quantization.scheme(re.sub(r"(experts\.\d+)\.gate_", r"\1.up_", module))
        has_group_index = bool(scheme and scheme.act_order)

        def group_ids() -> np.ndarray:
            in_order = consecutive_groups(num_inputs, scheme)
            # The seed is fixed, since modules that share their input are ordered alike.
            return np.random.default_rng(0).permutation(in_order) if has_group_index else in_order

        bound = spec.hidden_size**-0.5
        read = functools.partial(
            _random_codes, _seed(module), scheme, num_inputs, num_outputs, bound
        )
        return Matrix(module, scheme, num_outputs, group_ids, read, has_group_index)

    return quantized_sources(spec, family, make_matrix)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _random_codes(
    seed: jax.Array, scheme: Scheme | None, num_inputs: int, num_outputs: int, bound: float
) -> Codes:
    """Returns the codes of a matrix whose weights lie within `bound` of zero."""
    values = jax.random.uniform(jax.random.key(seed), (num_inputs, num_outputs), "float32", -1, 1)
    if not scheme:
        return Codes(values * bound)
    num_groups = cdiv(num_inputs, scheme.group_size or num_inputs)
    ones = jnp.ones((num_groups, num_outputs))
    if scheme.coding == "float8":
        return Codes(values.astype(jnp.float8_e4m3fn).view(jnp.uint8), ones * bound)
    if scheme.coding == "mxfp4":
        codes = (values * 6).astype(jnp.float4_e2m1fn).view(jnp.uint4).astype(jnp.uint8)
        return Codes(codes, ones * 2.0 ** math.floor(math.log2(bound / 6)))
    middle = middle_code(scheme.coding)
    codes = (jnp.rint(values * (middle - 1)) + middle).astype(jnp.uint8)
    zero_points = None if scheme.symmetric else (ones * middle).astype(jnp.uint8)
    return Codes(codes, ones * bound / middle, zero_points)


def _drawing_order(axis: str) -> tuple[bool, str]:
    """An expert layer's axes are named for how they are sharded, which must not change a value."""
    if axis in EXPERT_AXES:
        return False, "experts"
    return axis == "hidden", "intermediate" if axis in INTERMEDIATE_AXES else axis


def _seed(name: str) -> np.uint32:
    return np.uint32(zlib.crc32(name.encode()))
