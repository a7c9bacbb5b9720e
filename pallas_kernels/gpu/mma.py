"""The product on tensor cores that have no `wgmma`."""

from typing import Any

import jax.experimental.mosaic.gpu as mgpu
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.layouts import Ref


def mma(total: Array, left: Ref | Array, right: Ref) -> Array:
    """`total + left @ right`, with operands from shared memory or, on the left, from registers."""
    right = plgpu.load(right, layout=plgpu.Layout.MMA_RHS(right.dtype))
    if isinstance(left, Array):
        return mma_from_registers(total, left, right)
    return plgpu.mma(total, plgpu.load(left, layout=plgpu.Layout.MMA_LHS(left.dtype)), right)


def mma_from_registers(total: Array, left: Array, right: Array) -> Array:
    """`left` has the accumulators' layout. The left operand's gives each thread the same elements
    in the same order, but Mosaic has no cast between the two."""
    layout: Any = plgpu.Layout.MMA_LHS(left.dtype)

    @plgpu.inline_mgpu(
        arg_types=(plgpu.Layout.WGMMA, plgpu.Layout.WGMMA, plgpu.Layout.MMA_RHS(right.dtype)),
        return_type=plgpu.ShapeDtypeStruct(total.shape, total.dtype, plgpu.Layout.WGMMA),
    )
    def multiply(_: Any, total: Any, left: Any, right: Any) -> mgpu.FragmentedArray:
        target = layout.to_mgpu()
        registers = left.registers.reshape(target.registers_shape(left.shape))
        operand = mgpu.FragmentedArray(_registers=registers, _layout=target, _is_signed=None)
        return mgpu.mma(total, operand, right)

    return multiply(total, left, right)
