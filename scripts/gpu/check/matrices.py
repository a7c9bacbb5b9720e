"""Random input for the matmuls, made on the device."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import BITS, Coding, Matrices, PackedMatrices, pack_codes

FLOAT8_NAN = 0x7F  # It is NaN with either sign.
# About the root mean square of a random code's value.
TYPICAL_VALUE: dict[Coding, int] = {"int4": 6, "int8": 100, "float8": 100, "mxfp4": 3}


class Layer(NamedTuple):
    """The format and the size of a linear layer's weights. Without a coding, they are dense."""

    coding: Coding | None
    inputs: int
    outputs: int
    group_size: int = 128
    has_zeros: bool = False
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        groups = f" in groups of {self.group_size}" if self.coding else ""
        zeros = " with zeros" if self.has_zeros else ""
        size = f"{self.inputs} x {self.outputs}"
        return f"{self.coding or 'dense'}{groups}{zeros}, {size}, {self.dtype}"


def random_activations(layer: Layer, num_rows: int) -> jax.Array:
    draw = partial(jax.random.normal, shape=(num_rows, layer.inputs))
    return jax.jit(lambda: draw(jax.random.key(0)).astype(layer.dtype))()


def random_matrices(layer: Layer, count: int = 1) -> Matrices:
    """Return a stack of matrices whose outputs are about as large as their inputs."""
    return jax.jit(partial(_draw_matrices, layer, count))()


def random_choices(num_tokens: int, num_experts: int, top_k: int, seed: int = 0) -> np.ndarray:
    """Return each token's distinct experts, [tokens, top_k]. All are equally likely."""
    scores = np.random.default_rng(seed).random((num_tokens, num_experts))
    return scores.argsort(axis=1)[:, :top_k].astype(np.int32)


def bytes_of(*stacks: Matrices) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(stacks))


def _draw_matrices(layer: Layer, count: int) -> Matrices:
    values_key, scales_key, zeros_key = jax.random.split(jax.random.key(1), 3)
    size = layer.inputs**-0.5
    if layer.coding is None:
        weights = jax.random.normal(values_key, (count, layer.inputs, layer.outputs))
        return (size * weights).astype(layer.dtype)

    bits = BITS[layer.coding]
    random_bytes = jax.random.bits(values_key, (count * layer.inputs, layer.outputs), "uint8")
    codes = random_bytes >> (8 - bits)
    if layer.coding == "float8":
        codes = jnp.where(codes & FLOAT8_NAN == FLOAT8_NAN, 0, codes)
    by_group = count, layer.inputs // layer.group_size, layer.outputs
    scales = jax.random.uniform(scales_key, by_group, minval=0.5, maxval=2)
    scales *= size / TYPICAL_VALUE[layer.coding]
    zeros = jax.random.randint(zeros_key, by_group, 0, 1 << bits).astype(layer.dtype)
    return PackedMatrices(
        pack_codes(codes, bits).reshape(count, -1, layer.outputs),
        scales.astype("float32" if layer.coding == "float8" else layer.dtype),
        zeros if layer.has_zeros else None,
        layer.coding,
    )
