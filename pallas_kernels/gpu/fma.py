"""A fused multiply-add that the compilers can neither split nor choose differently.

They fuse `a * b + c` or not as the code around it suggests, so two kernels may round it
differently. Code has the same bits everywhere if no product of its own feeds a plain addition.
"""

from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm


def multiply_add(a: Array, b: Array | float, c: Array | float, layout: Any) -> Array:
    """Return `a * b + c` in float32, rounded once. `b` and `c` are scalars or have `a`'s shape."""

    @plgpu.inline_mgpu(
        arg_types=(layout, layout, layout),
        return_type=plgpu.ShapeDtypeStruct(a.shape, a.dtype, layout),
    )
    def compute(_: Any, a: Any, b: Any, c: Any) -> mgpu.FragmentedArray:
        registers = a.registers.copy()
        operands = zip(a.registers.flat, b.registers.flat, c.registers.flat, strict=True)
        for i, operand in enumerate(operands):
            registers.flat[i] = llvm.intr_fma(*operand)
        return mgpu.FragmentedArray(_registers=registers, _layout=a.layout, _is_signed=None)

    def in_layout(x: Array | float) -> Array:
        return plgpu.layout_cast(x if isinstance(x, Array) else jnp.full_like(a, x), layout)

    return compute(in_layout(a), in_layout(b), in_layout(c))
