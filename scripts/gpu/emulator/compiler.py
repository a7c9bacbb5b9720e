"""Compiles StableHLO for a described card, in a process of that card's own.

Mosaic keeps a process's first architecture, and prints its listings to standard output. With a
process for each card, a test can emulate any card whatever was compiled before it.
"""

import atexit
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

from jax.extend.backend import get_compile_options
from jax.interpreters import mlir
from jaxlib.xla_client import DeviceList

from scripts.gpu.compiler.gpus import CARDS, described
from scripts.gpu.emulator.errors import EmulationError

_REPLY = "compiler's reply: "


def compile_module(card: str, module: str) -> str:
    """Returns the PTX and the host code of the module's kernel.

    Ask for each kernel only once, since Mosaic prints nothing for one that it has cached.
    """
    process = _compiler_process(card)
    assert process.stdin and process.stdout
    print(json.dumps(module), file=process.stdin, flush=True)
    lines: list[str] = []
    for line in process.stdout:
        if not line.startswith(_REPLY):
            lines.append(line)
        elif error := json.loads(line.removeprefix(_REPLY)):
            raise EmulationError(f"the kernel does not compile for the {card}: {error}")
        else:
            return "".join(lines)
    _compiler_process.cache_clear()
    raise EmulationError(f"the compiler for the {card} ended with status {process.wait()}")


@functools.cache
def _compiler_process(card: str) -> subprocess.Popen[str]:
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "MOSAIC_GPU_DUMP_PTX": "1",
        "MOSAIC_GPU_DUMP_HOST_LLVM": "1",
    }
    process = subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import serve; serve({card!r})"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=Path(__file__).parents[3],
        env=os.environ | settings,
    )
    atexit.register(process.communicate)
    return process


def serve(card: str) -> None:
    """Compiles a module for each line of standard input, until that is closed."""
    with described(CARDS[card]) as devices:
        for line in sys.stdin:
            error = None
            module = mlir.ir.Module.parse(json.loads(line), mlir.make_ir_context())
            options = get_compile_options(num_replicas=1, num_partitions=1)
            try:
                devices[0].client.compile(module, DeviceList(tuple(devices)), options)
            except RuntimeError as failure:
                error = str(failure)
            print(f"\n{_REPLY}{json.dumps(error)}", flush=True)
