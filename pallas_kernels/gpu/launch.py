"""Launching a kernel, on a GPU or in the interpreter."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.interpreter import interpret_kernel

_launchers: list[Callable[..., Any]] = []


def launch(
    body: Callable[..., None], arguments: Sequence[Any], *, interpret: bool, **options: Any
) -> Any:
    """Call `plgpu.kernel(body, **options)` on the arguments. Every kernel launches here."""
    if _launchers:
        return _launchers[-1](body, arguments, **options)
    if interpret:
        return interpret_kernel(body, arguments, **options)
    return plgpu.kernel(body, **options)(*arguments)


@contextlib.contextmanager
def launching_with(launcher: Callable[..., Any]) -> Iterator[None]:
    """Hand every launch that any thread traces in this block to a tool, such as an emulator."""
    _launchers.append(launcher)
    try:
        yield
    finally:
        _launchers.pop()
