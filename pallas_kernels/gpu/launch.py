"""Launching a kernel, on a GPU or in the interpreter."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.interpreter import interpret_kernel


def launch(
    body: Callable[..., None], arguments: Sequence[Any], *, interpret: bool, **options: Any
) -> Any:
    """Calls `plgpu.kernel(body, **options)` on the arguments."""
    if interpret:
        return interpret_kernel(body, arguments, **options)
    return plgpu.kernel(body, **options)(*arguments)
