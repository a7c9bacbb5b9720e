"""Starting JAX, and choosing devices."""

import ctypes
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import numpy as np
from jax._src import xla_bridge
from jax._src.cache_key import _hash_accelerator_config
from jax.sharding import Mesh

from jaxinfer.model.sharding import MODEL_AXIS, on_cpu
from pallas_kernels.gpu.architecture import AMPERE, generation_of

FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
JAX_DEFAULT_FRACTION = 0.75


def configure_jax(gpu_memory_utilization: float) -> None:
    """Fills in only what the user has not set."""
    if not xla_bridge.backends_are_initialized() and not _fraction_setting():
        os.environ[FRACTION_VARIABLES[0]] = str(gpu_memory_utilization)
    if not _has_nvidia_driver():
        # Without a driver, the CUDA plugin's version check can crash the process.
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


@contextmanager
def plain_jax() -> Iterator[None]:
    """Shields the engine from the mesh and the 64-bit mode that a calling program may have set."""
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    with jax.set_mesh(None) if has_mesh else nullcontext(), jax.enable_x64(False):
        yield


def allocator_fraction() -> float:
    """The share of a card that JAX may use."""
    return float(_fraction_setting() or JAX_DEFAULT_FRACTION)


def make_meshes(devices: Sequence[Any], tensor_parallel: int, data_parallel: int) -> list[Mesh]:
    """A mesh for each replica. Neighbouring devices, which have the fastest links, share one."""
    if tensor_parallel * data_parallel > len(devices):
        raise ValueError(
            f"tensor_parallel_size {tensor_parallel} times data_parallel_size {data_parallel} "
            f"exceeds the {len(devices)} {devices[0].platform} device(s) that JAX sees"
        )
    devices = sorted(devices, key=lambda device: (device.process_index, device.id))
    starts = range(0, tensor_parallel * data_parallel, tensor_parallel)
    return [Mesh(devices[start : start + tensor_parallel], (MODEL_AXIS,)) for start in starts]


def hosts_of(mesh: Mesh) -> list[int]:
    return sorted({device.process_index for device in mesh.devices.flat})


def describe_machine(mesh: Mesh) -> tuple[object, ...]:
    """What can change a program's machine code or its bits, besides its own code and options."""
    devices = mesh.devices.ravel()
    hardware = hashlib.sha256()
    _hash_accelerator_config(hardware, devices)  # It is what JAX keys compiled programs by.
    return (
        hardware.hexdigest(),
        np.show_config("dicts").get("SIMD Extensions"),
        devices[0].client.platform_version,
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        jax.__version__,
        jax.lib.__version__,
        os.environ.get("XLA_FLAGS"),
        jax.config.values["jax_disable_most_optimizations"],
    )


def has_bfloat16() -> bool:
    """Cards before Ampere only emulate it."""
    return (generation_of(jax.local_devices()[0]) or AMPERE) >= AMPERE


def gpu_memory(mesh: Mesh) -> dict[str, int] | None:
    """The allocator's figures on the fullest device, if it keeps any."""
    memory = [device.memory_stats() for device in mesh.local_devices]
    if on_cpu(mesh) or not all(stats and stats.get("bytes_limit") for stats in memory):
        return None
    return max(memory, key=lambda stats: stats["bytes_in_use"])


def _fraction_setting() -> str | None:
    return next(filter(None, map(os.environ.get, FRACTION_VARIABLES)), None)


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
