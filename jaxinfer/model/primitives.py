"""Products, norms and rotations. Activations between them are float32, whatever the weights are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.model.spec import ModelSpec, Rope
from pallas_kernels import for_cpu

Rotation = tuple[Float[Array, "tokens 1 pairs"], Float[Array, "tokens 1 pairs"]]
SKETCH_SIZE = 32


def transfer_dtype(spec: ModelSpec) -> str:
    """The dtype in which a large matmul result goes to memory, or to other devices.

    On a GPU, bfloat16 halves that traffic. Float16 stays in float32, because no norm bounds these
    results and they can overflow it. A CPU gains nothing, since it computes in float32.
    """
    return "bfloat16" if spec.dtype == "bfloat16" and not for_cpu() else "float32"


def all_reduce_dtype(spec: ModelSpec, mesh: Mesh) -> str:
    """The dtype of the devices' partial sums. A lone device sends nothing, and so never rounds."""
    return transfer_dtype(spec) if mesh.size > 1 else "float32"


def contract(
    x: Array,
    weight: Array,
    x_axes: tuple[int, ...],
    axes: tuple[int, ...],
    result_dtype: str = "float32",
) -> Array:
    """A matmul that is written, and summed over devices, in `result_dtype`. It returns float32."""
    rows = len(x)
    if rows == 1:
        # For a lone row, XLA on a CPU converts the whole weight to float32: five times slower.
        x = jnp.concatenate([x, x])
    return lax.dot_general(
        x.astype(weight.dtype),
        weight,
        ((x_axes, axes), ((), ())),
        # A GPU would otherwise round float32 operands to 10 bits.
        precision="highest" if weight.dtype == jnp.float32 else None,
        preferred_element_type=result_dtype,
    )[:rows].astype(jnp.float32)


@jax.named_scope("norm")
def rms_norm(spec: ModelSpec, weight: Array | None, x: Array) -> Array:
    """Without a weight, the model has no norm in this place."""
    if weight is None:
        return x
    scale = lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + spec.norm_epsilon)
    return x * scale * (weight.astype(jnp.float32) + spec.norm_offset)


@jax.named_scope("rope")
def rotation_at(
    rope: Rope, positions: Int[Array, " tokens"], extended: Bool[Array, " tokens"] | bool = False
) -> Rotation:
    frequencies = jnp.array(rope.frequencies, "float32")
    if rope.extended_frequencies:
        others = jnp.array(rope.extended_frequencies, "float32")
        frequencies = jnp.where(jnp.reshape(extended, (-1, 1, 1)), others, frequencies)
    angles = positions.astype(jnp.float32)[:, None, None] * frequencies
    return jnp.cos(angles) * rope.scale, jnp.sin(angles) * rope.scale


@jax.named_scope("rope")
def rotate(x: Float[Array, "tokens heads size"], rotation: Rotation) -> Array:
    cos, sin = rotation
    pairs = cos.shape[-1]
    first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def sketch(x: Any) -> Any:
    """A fixed random projection of NumPy's or JAX's rows, which roughly keeps their distances."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], "f4"), (x.shape[-1], SKETCH_SIZE))
    return x @ signs if isinstance(x, np.ndarray) else jnp.dot(x, signs, precision="highest")
