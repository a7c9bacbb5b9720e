"""Compiling for an H100 on a machine that has no GPU."""

import contextlib
import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

from pallas_kernels import why_no_kernel

MEMORY_BYTES = 80 << 30
SHARED_BYTES_PER_BLOCK = 227 << 10

_TARGET = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.7
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  shared_memory_per_block: {48 << 10}
  shared_memory_per_block_optin: {SHARED_BYTES_PER_BLOCK}
  shared_memory_per_core: {228 << 10}
  l2_cache_size: {50 << 20}
  device_memory_size: {MEMORY_BYTES}
  memory_bandwidth: 3350000000000
}}
"""

_no_kernels = why_no_kernel("bfloat16", 64, 64)
needs_kernels = pytest.mark.skipif(_no_kernels is not None, reason=str(_no_kernels))
needs_compiler = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None,
    reason="needs the kernel-test dependency group",
)


@contextlib.contextmanager
def h100s(count=1):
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
                platform="cuda", target_config=_TARGET, topology=f"1x1x{count}"
            ).devices
            with jax.default_device(devices[0]):
                yield devices
    finally:
        jax.config.update("jax_enable_compilation_cache", cached)


@dataclass
class MachineCode:
    architecture: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    assembler_log: str
    instructions: str


def compile_kernel(function, arguments, folder):
    """Compiles a function that holds one kernel, which this process has not compiled before."""
    with h100s() as devices, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=str(folder)):
        placed = jax.NamedSharding(jax.sharding.Mesh(devices, ("gpu",)), jax.P())
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), arguments
        )
        jax.jit(function).lower(*shapes).compile()

    def dump(suffix):
        (path,) = folder.glob(f"*{suffix}")
        return path.read_text()

    log = dump(".ptxas")
    return MachineCode(
        architecture=re.search(r"sm_\w+", log)[0],
        registers=int(re.search(r"Used (\d+) registers", log)[1]),
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill", log))),
        shared_bytes=int(re.search(r"smem_scratch_bytes=(\d+)", dump(".resources.txt"))[1]),
        assembler_log=log,
        instructions=dump(".sass_ctrl"),
    )


def assert_good_kernel(function, arguments, folder, spilled_bytes=0):
    from pallas_kernels.hopper.attention import CONSUMER_REGISTERS, PRODUCER_REGISTERS

    code = compile_kernel(function, arguments, folder)
    assert code.architecture == "sm_90a"
    assert code.spilled_bytes <= spilled_bytes
    assert code.shared_bytes <= SHARED_BYTES_PER_BLOCK
    assert "Performance Loss" not in code.assembler_log
    assert "HGMMA" in code.instructions
    assert "UTMALDG" in code.instructions
    if "USETMAXREG" in code.instructions:  # a warpgroup would wait for ever for missing registers
        assert 3 * code.registers >= 2 * CONSUMER_REGISTERS + PRODUCER_REGISTERS
    return code
