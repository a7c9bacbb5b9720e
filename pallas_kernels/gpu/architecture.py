"""The device that operations are being traced for."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.backend import get_default_device

AMPERE = 8  # the first generation with cp.async and bf16 matmuls
ROWS = 64  # the rows of one warpgroup's matmul
# The compute capabilities whose thread blocks get 99 KiB of shared memory. Others get 163 or more.
SMALL_SHARED_MEMORY = ("8.6", "8.9", "12.")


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


def why_not_on(device: Any, head_size: int = 0) -> str | None:
    """Return why the kernels cannot run on this device with such heads, or None if they can."""
    if (generation_of(device) or 0) < AMPERE:
        return f"the kernels are for NVIDIA GPUs from Ampere on, and this is {device.device_kind}"
    if head_size > 256 and device.compute_capability.startswith(SMALL_SHARED_MEMORY):
        return f"{device.device_kind} has too little shared memory for heads of {head_size}"
    return None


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
