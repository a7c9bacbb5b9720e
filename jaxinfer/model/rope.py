"""Rotary position embeddings."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# The cosine and the sine of each token's angles.
Rotation = tuple[Float[Array, "tokens 1 pairs"], Float[Array, "tokens 1 pairs"]]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # In radians per position, for each rotated pair.
    scale: float = 1.0  # It multiplies the cosine and the sine.
    # LongRoPE and dynamic NTK turn every token of a sequence that is longer than the original
    # length by other frequencies.
    original_length: int | None = None
    extended_frequencies: tuple[float, ...] | None = None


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
def rotate(x: Float[Array, "tokens heads size"], rotation: Rotation | None) -> Array:
    """Without a rotation, the layer has no RoPE."""
    if rotation is None:
        return x
    cos, sin = rotation
    pairs = cos.shape[-1]
    first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
