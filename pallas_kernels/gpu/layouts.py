"""Register and shared-memory layouts. `mma` and `wgmma` accumulate in the same layout."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.architecture import ROWS as ROWS
from pallas_kernels.gpu.architecture import current_gpu

Ref = Any
# `mma` takes this many columns of a head at a time, so that they fit in registers.
MMA_COLUMNS = 32


def zeros(shape: tuple[int, int]) -> Array:
    """Return a float32 accumulator."""
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def broadcast_rows(vector: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(vector, like.shape, [0])


def gmem_copy_layout(staging: Ref) -> Any:
    """Return the layout for copying a tile to or from global memory, 16 bytes per thread."""
    columns = staging.shape[1] if current_gpu().has_wgmma else MMA_COLUMNS
    swizzle = math.gcd(128, columns * staging.dtype.itemsize)
    return plgpu.Layout.SMEM_GMEM_COPY(staging.shape, staging.dtype, swizzle=swizzle)


def swizzled(shape: tuple[int, ...], dtype: jnp.dtype, columns: int | None = None) -> Any:
    """Return the type of a shared buffer that is read `columns` at a time, or in whole rows."""
    swizzle = math.gcd(128, (columns or shape[-1]) * dtype.itemsize)
    tiling = plgpu.TilingTransform((8, swizzle // dtype.itemsize))  # type: ignore[abstract]
    # The rows of the narrowest tile already lie in different banks.
    swizzling = [plgpu.SwizzleTransform(swizzle)] if swizzle > 16 else []  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, *swizzling))


def unknown_zero(step: Array) -> Array:
    """Return a zero that, for all the compilers know, changes from step to step.

    They hoist the descriptors of a `wgmma` operand at a fixed address out of a loop. That takes two
    registers for every 16 columns, which a wide head cannot spare.
    """
    return step >> 30
