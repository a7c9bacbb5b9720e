"""Describes GPUs to XLA, so that it compiles for them without one.

A process can compile for only one of them, since Mosaic keeps its first target.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from jaxinfer.utils.rounding import round_up

REGISTERS_PER_MULTIPROCESSOR = 65536
RESERVED_SHARED_BYTES = 1024  # The driver takes this much from each thread block.


class Card(NamedTuple):
    """The specification of a GPU."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_memory_kib: int
    memory_gib: int
    terabytes_per_second: float

    @property
    def architecture(self) -> str:
        major, minor = self.capability
        return f"sm_{major}{minor}{'a' if major >= 9 else ''}"

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """Returns how many thread blocks of a kernel one multiprocessor can run at once."""
        return min(
            self.threads_per_multiprocessor // threads,
            REGISTERS_PER_MULTIPROCESSOR // (threads * round_up(registers, 8)),
            (self.shared_memory_kib << 10) // (shared_bytes + RESERVED_SHARED_BYTES),
        )


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 164, 80, 2.0),
    "l4": Card("NVIDIA L4", (8, 9), 58, 1536, 100, 24, 0.3),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 228, 80, 3.35),
    "b200": Card("NVIDIA B200", (10, 0), 148, 2048, 228, 180, 8.0),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 1536, 100, 32, 1.8),
}


@contextlib.contextmanager
def described(card: Card = CARDS["h100"], count: int = 1) -> Iterator[list[Any]]:
    """Yields compile-only devices, with the wheel's CUDA tools ahead of the system's."""
    # Importing it sets variables, which would be lost if that happened inside the patch below.
    importlib.import_module("jax.experimental.mosaic.gpu")
    cuda = next(path for entry in sys.path if (path := Path(entry, "nvidia", "cu13")).is_dir())
    tools = {"CUDA_HOME": str(cuda), "PATH": f"{cuda / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    cached = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        with mock.patch.dict(os.environ, tools):
            devices = topologies.get_topology_desc(
                platform="cuda", target_config=_target(card), topology=f"1x1x{count}"
            ).devices
            with jax.default_device(devices[0]):
                yield devices
    finally:
        jax.config.update("jax_enable_compilation_cache", cached)


def _target(card: Card) -> str:
    major, minor = card.capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
          core_count: {card.multiprocessors}
          fpus_per_core: 128
          clock_rate_ghz: 1.7
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: {card.threads_per_multiprocessor}
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
          registers_per_core_limit: {REGISTERS_PER_MULTIPROCESSOR}
          registers_per_block_limit: {REGISTERS_PER_MULTIPROCESSOR}
          shared_memory_per_block: {48 << 10}
          shared_memory_per_block_optin: {(card.shared_memory_kib << 10) - RESERVED_SHARED_BYTES}
          shared_memory_per_core: {card.shared_memory_kib << 10}
          l2_cache_size: {50 << 20}
          device_memory_size: {card.memory_gib << 30}
          memory_bandwidth: {int(card.terabytes_per_second * 1e12)}
        }}
    """
