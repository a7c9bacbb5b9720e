"""The device that operations are being traced for."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.backend import get_default_device

AMPERE = 8  # the first with cp.async and bf16 products


class Gpu(NamedTuple):
    generation: int  # of the compute capability
    multiprocessors: int

    @property
    def has_wgmma(self) -> bool:
        return self.generation == 9

    @property
    def has_tma(self) -> bool:
        return self.generation >= 9

    @property
    def blocks_to_fill(self) -> int:
        """Two resident blocks on each multiprocessor, twice over."""
        return 4 * self.multiprocessors


H100 = Gpu(9, 132)
_interpreted = contextvars.ContextVar("interpreted_gpu", default=H100)


def for_cpu() -> bool:
    """Whether to trace the form of an operation that is faster on a CPU. Either is right anywhere,
    and `lax.platform_dependent` would spend start-up time on tracing both."""
    return get_default_device().platform == "cpu"


def generation_of(device: Any) -> int | None:
    """None for what is no NVIDIA GPU."""
    major = getattr(device, "compute_capability", "").partition(".")[0]
    return int(major) if major.isdigit() else None


def why_not_on(device: Any) -> str | None:
    if (generation_of(device) or 0) >= AMPERE:
        return None
    return f"the kernels are for NVIDIA GPUs from Ampere on, and this is {device.device_kind}"


def current_gpu() -> Gpu:
    """The default device, as for Mosaic itself; without a GPU, the one that is interpreted."""
    device = get_default_device()
    generation = generation_of(device)
    return Gpu(generation, device.core_count) if generation else _interpreted.get()


@contextlib.contextmanager
def interpreting(gpu: Gpu) -> Iterator[None]:
    """Kernels that are traced in this block for the interpreter take that GPU's form."""
    token = _interpreted.set(gpu)
    try:
        yield
    finally:
        _interpreted.reset(token)
