"""Compiles each kernel for a described GPU, and reads its resources from the compiler's log."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp

from pallas_kernels import (
    BITS,
    AttentionOptions,
    Coding,
    PackedMatrices,
    Span,
    SparseIndex,
    compute_line_masses,
    decode_attention,
    pages_shape,
    prefill_attention,
    quantized_matmul,
    sparse_prefill_attention,
)
from scripts.gpu.compiler.gpus import Card, described

Kernel = tuple[Callable[..., Any], tuple[Any, ...]]


class MachineCode(NamedTuple):
    """The resources that a compiled kernel uses, with the compiler's listing."""

    architecture: str
    threads: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    resident_blocks: int
    listing: str  # It has the resources, the PTX, the assembler's log and the instructions.


def compile_kernel(card: Card, function: Callable[..., Any], arguments: Any) -> MachineCode:
    """Compiles a function whose kernels this process has not compiled before.

    Attention launches a second kernel to merge its splits. Of that one, only the spills count.
    """
    with described(card) as devices:
        placed = jax.NamedSharding(jax.sharding.Mesh(devices, ("gpu",)), jax.P())
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), arguments
        )
        listing = _listing(lambda: jax.jit(function).lower(*shapes).compile())
    shared_bytes = [int(size) for size in re.findall(r"smem_scratch_bytes=(\d+)", listing)]
    name = re.findall(r"\.entry (?!merge_splits)(\w+)", listing)[0]
    usage = {
        "threads": int(re.findall(rf"(?s)\.entry {name}\b.*?\.(?:req|max)ntid (\d+)", listing)[0]),
        "registers": int(re.findall(rf"(?s)function '{name}'.*?Used (\d+) registers", listing)[0]),
        "shared_bytes": max(shared_bytes),
    }
    return MachineCode(
        architecture=re.findall(r"entry function .* for '(sm_\w+)'", listing)[0],
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill", listing))),
        resident_blocks=card.resident_blocks(**usage),
        listing=listing,
        **usage,
    )


def _listing(build: Callable[[], Any]) -> str:
    """Capture Mosaic's dumps from stdout. Dumping to a folder adds 50 MB or more of passes."""
    dumps = {f"MOSAIC_GPU_DUMP_{part}": "1" for part in ("RESOURCES", "PTX", "PTXAS", "SASS")}
    with tempfile.TemporaryFile("w+") as file, mock.patch.dict(os.environ, dumps):
        sys.stdout.flush()
        terminal = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            # Part of it is printed from Python, whose stdout may not be the process's.
            with open(1, "w", closefd=False) as stdout, contextlib.redirect_stdout(stdout):
                build()
        finally:
            sys.stdout.flush()
            os.dup2(terminal, 1)
            os.close(terminal)
        file.seek(0)
        return file.read()


def _attention(
    head_size: int, page_size: int, group: int, dtype: str = "bfloat16", **changes: Any
) -> dict[str, Kernel]:
    """Returns each attention kernel, with arguments for eight KV heads."""
    shaped: Any = jax.ShapeDtypeStruct
    num_heads = 8 * group
    settings = {"options": AttentionOptions(head_size**-0.5, **changes), "backend": "mosaic"}
    pages = shaped(pages_shape(1024, 8, page_size, head_size), dtype)
    max_pages = 8192 // page_size
    queries = shaped((512, num_heads, head_size), dtype)

    def integers(*shape: int) -> Any:
        return shaped(shape, jnp.int32)

    cache = pages, integers(4, max_pages), integers(4)
    index = SparseIndex(
        shaped((num_heads, 8, 128), bool), integers(num_heads, 64), shaped((num_heads, 8, 64), bool)
    )
    segment = queries, pages, integers(max_pages), Span(integers(), integers()), index
    return {
        "decode": (
            partial(decode_attention, **settings),
            (shaped((4, 1, num_heads, head_size), dtype), *cache),
        ),
        "prefill": (partial(prefill_attention, **settings), (queries, *cache, integers(5))),
        "sparse": (partial(sparse_prefill_attention, **settings), segment),
        "lines": (partial(compute_line_masses, **settings), segment[:-1]),
    }


def _matmul(coding: Coding, tokens: int, group_size: int, zeros: bool, dtype: str) -> Kernel:
    shaped: Any = jax.ShapeDtypeStruct
    scales = shaped((1, 4096 // group_size, 4096), dtype)
    words = shaped((1, 4096 * BITS[coding] // 16, 4096), "uint16")
    matrices = PackedMatrices(words, scales, scales if zeros else None, coding)
    return partial(quantized_matmul, backend="mosaic"), (shaped((tokens, 4096), dtype), matrices)


def _named(suffix: str, kernels: dict[str, Kernel]) -> dict[str, Kernel]:
    return {f"{name}, {suffix}": kernel for name, kernel in kernels.items()}


LLAMA = _attention(128, 64, 4) | {"W4A16": _matmul("int4", 16, 128, False, "bfloat16")}
KERNELS = (
    LLAMA
    | _named("head 64, pages of 16, fp16", _attention(64, 16, 3, "float16"))
    | _named("head 96, pages of 8, window", _attention(96, 8, 1, window=700))
    | _named("head 256, soft cap", _attention(256, 64, 2, window=4096, soft_cap=50.0))
    | {
        "W4A16, 256 rows, zeros, fp16": _matmul("int4", 256, 32, True, "float16"),
        "W4A16, 32 rows, groups of 16": _matmul("int4", 32, 16, True, "bfloat16"),
        "W8A16, 32 rows, groups of 16": _matmul("int8", 32, 16, True, "bfloat16"),
    }
)
