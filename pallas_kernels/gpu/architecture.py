"""The device that operations are being traced for."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.backend import get_default_device

AMPERE = 8  # the first generation with cp.async and bf16 matmuls


class Gpu(NamedTuple):
    """The properties of an NVIDIA GPU that decide which form of a kernel is traced."""

    generation: int  # the major compute capability
    multiprocessors: int

    @property
    def has_wgmma(self) -> bool:
        return self.generation == 9

    @property
    def has_tma(self) -> bool:
        return self.generation >= 9

    @property
    def blocks_to_fill(self) -> int:
        """The thread blocks that keep the GPU busy: two waves of two per multiprocessor."""
        return 4 * self.multiprocessors


H100 = Gpu(9, 132)
_interpreted = contextvars.ContextVar("interpreted_gpu", default=H100)


def for_cpu() -> bool:
    """Whether to trace the form of an operation that is faster on a CPU.

    Both forms are correct on any device. `lax.platform_dependent` would trace both, which slows
    start-up.
    """
    return get_default_device().platform == "cpu"


def generation_of(device: Any) -> int | None:
    """Return the device's major compute capability, or None if it is not an NVIDIA GPU."""
    major = getattr(device, "compute_capability", "").partition(".")[0]
    return int(major) if major.isdigit() else None


def why_not_on(device: Any) -> str | None:
    """Return why the kernels cannot run on this device, or None if they can."""
    if (generation_of(device) or 0) >= AMPERE:
        return None
    return f"the kernels are for NVIDIA GPUs from Ampere on, and this is {device.device_kind}"


def current_gpu() -> Gpu:
    """Return the default device, as Mosaic does. Without a GPU, return the interpreted one."""
    device = get_default_device()
    generation = generation_of(device)
    return Gpu(generation, device.core_count) if generation else _interpreted.get()


@contextlib.contextmanager
def interpreting(gpu: Gpu) -> Iterator[None]:
    """Without a GPU, trace the kernels in this block in the form that they take on `gpu`."""
    token = _interpreted.set(gpu)
    try:
        yield
    finally:
        _interpreted.reset(token)
