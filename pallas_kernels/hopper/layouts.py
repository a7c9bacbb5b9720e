"""Arrays as wgmma wants them, in registers and in shared memory."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

ROWS = 64  # wgmma's height


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def per_row(vector: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(vector, like.shape, [0])


def swizzled(shape: tuple[int, ...], dtype: jnp.dtype, columns: int | None = None) -> Any:
    """Shared memory that is read `columns` at a time; by default, in whole rows."""
    swizzle = math.gcd(128, (columns or shape[-1]) * dtype.itemsize)
    tiling = plgpu.TilingTransform((8, swizzle // dtype.itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))  # type: ignore[abstract]
