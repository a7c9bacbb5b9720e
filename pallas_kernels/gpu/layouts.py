"""Arrays as the tensor cores want them. `mma` accumulates in the same layout as `wgmma`."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.architecture import current_gpu

Ref = Any
ROWS = 64  # of a warpgroup's products
PIECE = 32  # the columns of a head that `mma` takes at a time, so that they fit the registers


def zeros(shape: tuple[int, int]) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def per_row(vector: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(vector, like.shape, [0])


def by_lines(staging: Ref) -> Any:
    """The layout for moving a tile of queries to or from global memory: 16 bytes to a thread."""
    columns = staging.shape[1] if current_gpu().has_wgmma else PIECE
    swizzle = math.gcd(128, columns * staging.dtype.itemsize)
    return plgpu.Layout.SMEM_GMEM_COPY(staging.shape, staging.dtype, swizzle=swizzle)


def swizzled(shape: tuple[int, ...], dtype: jnp.dtype, columns: int | None = None) -> Any:
    """Shared memory that is read `columns` at a time; by default, in whole rows."""
    swizzle = math.gcd(128, (columns or shape[-1]) * dtype.itemsize)
    tiling = plgpu.TilingTransform((8, swizzle // dtype.itemsize))  # type: ignore[abstract]
    # The rows of the narrowest tile already lie in different banks.
    swizzling = [plgpu.SwizzleTransform(swizzle)] if swizzle > 16 else []  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, *swizzling))
