"""Launches Mosaic GPU kernels, on a GPU or in JAX's interpreter.

The kernels' private JAX imports and patches for JAX versions are all in this file.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

_detecting_races = contextvars.ContextVar("detecting_races", default=False)


def launch(
    body: Callable[..., None], arguments: Sequence[jax.Array], *, interpret: bool, **options: Any
) -> Any:
    """Calls `plgpu.kernel(body, **options)` on the arguments."""
    if not interpret:
        return plgpu.kernel(body, **options)(*arguments)
    _allow_several_devices()
    params = plgpu.InterpretGPUParams(detect_races=_detecting_races.get())
    with _older_interpreter_patches():
        return plgpu.kernel(body, interpret=params, **options)(*arguments)


@contextlib.contextmanager
def race_detection() -> Iterator[None]:
    """Raises if a kernel that is traced, interpreted and awaited in this block has a data race."""
    # Private, so imported only where a change in JAX cannot break the kernels on a GPU.
    from jax._src import dispatch
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call

    token = _detecting_races.set(True)
    try:
        yield
        if interpret_pallas_call.get_races().races_found:
            raise RuntimeError("the kernel has a data race")
    finally:
        _detecting_races.reset(token)
        # A failed kernel would otherwise fail the next one too.
        interpret_pallas_call.reset_gpu_interpret_mode_state()
        dispatch.runtime_tokens.clear()


@functools.cache
def _allow_several_devices() -> None:
    """All devices share the interpreter's state, and these methods act on the whole of it.

    The first device to finish a block would reset the others' registers and copies in mid-block,
    and the first to finish the kernel would report their live barriers as leaked.
    """
    from jax._src.pallas.mosaic_gpu.interpret.shared_memory import GPUSharedMemory

    def on_one_device_only(method: Callable[[Any], None]) -> Callable[[Any], None]:
        def guarded(memory: Any) -> None:
            # The constructor makes the state by resetting it.
            if memory.num_devices == 1 or not hasattr(memory, "next_regs_id"):
                method(memory)

        return guarded

    for name in ("reset_per_cluster_state", "assert_no_barriers_allocated"):
        if method := getattr(GPUSharedMemory, name, None):
            setattr(GPUSharedMemory, name, on_one_device_only(method))


@contextlib.contextmanager
def _older_interpreter_patches() -> Iterator[None]:
    """Before JAX 0.12, its wgmma takes no operand from registers, and no initial accumulator."""
    if jax.__version_info__ >= (0, 12):
        yield
        return
    wgmma = plgpu.wgmma

    def through_shared_memory(accumulator: Any, left: Any, right: Any) -> None:
        if isinstance(left, jax.Ref) or not isinstance(left, jax.Array):
            wgmma(accumulator, left, right)
            return

        def multiply(staging: Any) -> None:
            staging[...] = left
            plgpu.commit_smem()
            wgmma(accumulator, staging, right)

        pl.run_scoped(multiply, plgpu.SMEM(left.shape, left.dtype))

    def add_to_product(body: Callable[[Any], None]) -> Callable[[Any], jax.Array]:
        def from_zero(accumulator: Any) -> jax.Array:
            body(accumulator)
            return accumulator[...]

        return lambda start: start + pl.run_scoped(from_zero, plgpu.ACC(start.shape, start.dtype))

    with (
        mock.patch.object(plgpu, "wgmma", through_shared_memory),
        mock.patch.object(plgpu.ACC, "init", lambda start: start),
        mock.patch.object(pl, "run_state", add_to_product),
    ):
        yield
