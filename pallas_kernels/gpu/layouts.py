"""Arrays as the tensor cores want them. `mma` accumulates in the same layout as `wgmma`."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any
ROWS = 64  # of a warpgroup's products


def zeros(shape: tuple[int, int]) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def per_row(vector: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(vector, like.shape, [0])


def swizzled(shape: tuple[int, ...], dtype: jnp.dtype, columns: int | None = None) -> Any:
    """Shared memory that is read `columns` at a time; by default, in whole rows."""
    swizzle = math.gcd(128, (columns or shape[-1]) * dtype.itemsize)
    tiling = plgpu.TilingTransform((8, swizzle // dtype.itemsize))  # type: ignore[abstract]
    # The rows of the narrowest tile already lie in different banks.
    swizzling = [plgpu.SwizzleTransform(swizzle)] if swizzle > 16 else []  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, *swizzling))
