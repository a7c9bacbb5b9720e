"""Runs the PTX that Mosaic GPU emits on a CPU, in NumPy.

    with emulating("h100") as launches:
        output = jax.jit(function_with_kernels)(*arguments).block_until_ready()

Whatever the hardware leaves open is decided against the kernel; docs/testing.md lists how.
"""

from scripts.gpu.emulator.errors import EmulationError, KernelFault, Unsupported
from scripts.gpu.emulator.launches import emulating

__all__ = ["EmulationError", "KernelFault", "Unsupported", "emulating"]
