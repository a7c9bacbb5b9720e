"""The tensor-core matmul for GPUs that have no `wgmma`."""

from typing import Any

import jax.experimental.mosaic.gpu as mgpu
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.layouts import Ref


def mma(acc: Array, left: Ref | Array, right: Ref) -> Array:
    """Return `acc + left @ right`. `right` is in shared memory; `left` may be in registers."""
    right = plgpu.load(right, layout=plgpu.Layout.MMA_RHS(right.dtype))
    if isinstance(left, Array):
        return mma_from_registers(acc, left, right)
    return plgpu.mma(acc, plgpu.load(left, layout=plgpu.Layout.MMA_LHS(left.dtype)), right)


def mma_from_registers(acc: Array, left: Array, right: Array) -> Array:
    """Return `acc + left @ right`, where `left` has the accumulator's layout.

    That layout gives each thread the same elements in the same order as `MMA_LHS` does, but Mosaic
    has no cast between the two.
    """
    layout: Any = plgpu.Layout.MMA_LHS(left.dtype)

    @plgpu.inline_mgpu(
        arg_types=(plgpu.Layout.WGMMA, plgpu.Layout.WGMMA, plgpu.Layout.MMA_RHS(right.dtype)),
        return_type=plgpu.ShapeDtypeStruct(acc.shape, acc.dtype, plgpu.Layout.WGMMA),
    )
    def multiply(_: Any, acc: Any, left: Any, right: Any) -> mgpu.FragmentedArray:
        target = layout.to_mgpu()
        registers = left.registers.reshape(target.registers_shape(left.shape))
        operand = mgpu.FragmentedArray(_registers=registers, _layout=target, _is_signed=None)
        return mgpu.mma(acc, operand, right)

    return multiply(acc, left, right)
