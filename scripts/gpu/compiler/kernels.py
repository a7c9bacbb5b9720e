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

from jaxinfer.model.mlps.gated import GatedMLP
from pallas_kernels import (
    BITS,
    FP8_PAIRS,
    AttentionOptions,
    Coding,
    DeltaInputs,
    PackedMatrices,
    RowTiles,
    Span,
    SparseIndex,
    compute_line_masses,
    decode_attention,
    delta_decode,
    grouped_matmul,
    matmul,
    pages_shape,
    prefill_attention,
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
    temporary_bytes: int  # of the whole function, in global memory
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
        compiled, listing = _listing(lambda: jax.jit(function).lower(*shapes).compile())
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
        temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
        listing=listing,
        **usage,
    )


def loop_instructions(listing: str) -> int:
    """Counts the instructions of the innermost loop that holds a kernel's matmuls."""
    lines = re.findall(r"^(?:\.L_x_\d+:| +/\*[0-9a-f]{4,}\*/ .*)", listing, re.MULTILINE)
    matmuls = [index for index, line in enumerate(lines) if re.search(r"\bHG?MMA\b", line)]
    labels_before = {line[:-1]: index for index, line in enumerate(lines[: matmuls[0]])}
    for end in range(matmuls[-1], len(lines)):
        branch = re.search(r"BRA.*`\((\S+)\)", lines[end])
        if branch and branch[1] in labels_before:
            return sum("/*" in line for line in lines[labels_before[branch[1]] : end + 1])
    raise ValueError("the kernel's matmuls are in no loop")


def _listing(build: Callable[[], Any]) -> tuple[Any, str]:
    """Capture Mosaic's dumps from stdout. Dumping to a folder adds 50 MB or more of passes."""
    dumps = {f"MOSAIC_GPU_DUMP_{part}": "1" for part in ("RESOURCES", "PTX", "PTXAS", "SASS")}
    with tempfile.TemporaryFile("w+") as file, mock.patch.dict(os.environ, dumps):
        sys.stdout.flush()
        terminal = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            # Part of it is printed from Python, whose stdout may not be the process's.
            with open(1, "w", closefd=False) as stdout, contextlib.redirect_stdout(stdout):
                built = build()
        finally:
            sys.stdout.flush()
            os.dup2(terminal, 1)
            os.close(terminal)
        file.seek(0)
        return built, file.read()


def _attention(
    head_size: int,
    page_size: int,
    group: int,
    dtype: str = "bfloat16",
    kv_heads: int = 8,
    has_sinks: bool = False,
    is_fp8: bool = False,
    **changes: Any,
) -> dict[str, Kernel]:
    """Returns each attention kernel that takes these options, with its arguments."""
    shaped: Any = jax.ShapeDtypeStruct
    num_heads = kv_heads * group
    options = AttentionOptions(head_size**-0.5, **changes)
    has_values = options.value_size is None
    shape = pages_shape(1024, kv_heads, page_size, head_size, has_values and not is_fp8)
    pages = shaped(shape, FP8_PAIRS if is_fp8 else dtype)
    max_pages = 8192 // page_size
    queries = shaped((512, num_heads, head_size), dtype)

    def integers(*shape: int) -> Any:
        return shaped(shape, jnp.int32)

    cache = pages, integers(4, max_pages), integers(4)
    index = SparseIndex(
        shaped((num_heads, 8, 128), bool), integers(num_heads, 64), shaped((num_heads, 8, 64), bool)
    )
    segment = queries, pages, integers(max_pages), Span(integers(), integers()), index
    settings: dict[str, Any] = {"options": options, "backend": "mosaic"}

    def kernel(operation: Callable[..., Any], *arguments: Any) -> Kernel:
        def attend(sinks: Any, *arrays: Any) -> Any:
            return operation(*arrays, sinks=sinks, **settings)

        return attend, (shaped((num_heads,), "float32") if has_sinks else None, *arguments)

    kernels = {
        "decode": kernel(decode_attention, shaped((4, 1, num_heads, head_size), dtype), *cache),
        "prefill": kernel(prefill_attention, queries, *cache, integers(5)),
    }
    if has_values and not options.batch_invariant:
        kernels["sparse"] = kernel(sparse_prefill_attention, *segment)
        if not has_sinks:
            kernels["lines"] = partial(compute_line_masses, **settings), segment[:-1]
    return kernels


def _matrices(
    coding: Coding | None, shape: tuple[int, int, int], group_size: int, zeros: bool, dtype: str
) -> Any:
    shaped: Any = jax.ShapeDtypeStruct
    if coding is None:
        return shaped(shape, dtype)
    stack, inputs, outputs = shape
    by_group = (stack, inputs // group_size, outputs)
    scales = shaped(by_group, "float32" if coding == "float8" else dtype)
    words = shaped((stack, inputs * BITS[coding] // 16, outputs), "uint16")
    return PackedMatrices(words, scales, scales if zeros else None, coding)


def _matmul(
    coding: Coding | None,
    tokens: int,
    group_size: int = 128,
    zeros: bool = False,
    dtype: str = "bfloat16",
) -> Kernel:
    """Dense weights go to the kernel only in a deterministic engine."""
    function = partial(matmul, backend="mosaic", batch_invariant=coding is None)
    matrices = _matrices(coding, (1, 4096, 4096), group_size, zeros, dtype)
    return function, (jax.ShapeDtypeStruct((tokens, 4096), dtype), matrices)


def _experts(coding: Coding | None, tile_rows: int, width: int, group_size: int = 128) -> Kernel:
    """Returns the first matmul of 32 gated experts with biases, whose sizes are both `width`."""
    shaped: Any = jax.ShapeDtypeStruct

    def gate_up(x: Any, matrices: Any, tiles: RowTiles, bias: Any) -> Any:
        gate = GatedMLP(width).gate
        return grouped_matmul(
            x, matrices, tiles, "mosaic", bias=bias, gate=gate, result_dtype=x.dtype
        )

    return gate_up, (
        shaped((64 * tile_rows, width), "bfloat16"),
        _matrices(coding, (32, width, 2 * width), group_size, False, "bfloat16"),
        RowTiles(shaped((32,), "int32"), shaped((64,), "int32")),
        shaped((32, 2 * width), "bfloat16"),
    )


def _gated_delta() -> Kernel:
    """Returns a decode of 32 rows, for a layer of Qwen3.5-9B."""
    shaped: Any = jax.ShapeDtypeStruct
    shapes = (16, 128), (16, 128), (32, 128), (32,), (32,)
    return partial(delta_decode, backend="mosaic"), (
        DeltaInputs(*(shaped((32, 1, *shape), "float32") for shape in shapes)),
        shaped((64, 32, 128, 128), "float32"),
        shaped((32,), "int32"),
        shaped((32, 1), "int32"),
    )


def _named(suffix: str, kernels: dict[str, Kernel]) -> dict[str, Kernel]:
    return {f"{name}, {suffix}": kernel for name, kernel in kernels.items()}


LLAMA = _attention(128, 64, 4) | {"W4A16": _matmul("int4", 16)}
_GPT_OSS = partial(_attention, 64, 64, 8, has_sinks=True)
_GEMMA_4 = partial(_attention, 512, 64, 8, kv_heads=2)
_DEEPSEEK = partial(_attention, 576, 64, 16, kv_heads=1, value_size=512)
_FORMS = {
    "sinks + window": _GPT_OSS(window=128),
    "sinks + invariant": _GPT_OSS(batch_invariant=True),
    "head 256 + pages of 16": _attention(256, 16, 4, kv_heads=4),
    "head 256 + invariant": _attention(256, 64, 4, kv_heads=4, batch_invariant=True),
    "head 256 + invariant + soft cap": _attention(
        256, 16, 2, window=4096, soft_cap=50.0, batch_invariant=True
    ),
    "head 512": _GEMMA_4(),
    "head 512 + invariant": _GEMMA_4(batch_invariant=True),
    "fp8": _attention(128, 64, 4, is_fp8=True),
    "fp8 + invariant": _attention(128, 64, 4, is_fp8=True, batch_invariant=True),
    "fp8 + head 256": _attention(256, 64, 4, kv_heads=4, is_fp8=True),
    "head 512 + fp8": _GEMMA_4(is_fp8=True),
    "latent": _DEEPSEEK(),
    "latent + invariant": _DEEPSEEK(batch_invariant=True),
}
KERNELS = (
    LLAMA
    | _named("head 64, pages of 16, fp16", _attention(64, 16, 3, "float16"))
    | _named("head 96, pages of 8, window", _attention(96, 8, 1, window=700))
    | _named("head 256, soft cap", _attention(256, 64, 2, window=4096, soft_cap=50.0))
    | {
        f"{operation} ({form})": kernel
        for form, kernels in _FORMS.items()
        for operation, kernel in kernels.items()
    }
    | _named("invariant", _attention(128, 64, 4, batch_invariant=True))
    | {
        "W4A16, 256 rows, zeros, fp16": _matmul("int4", 256, 32, True, "float16"),
        "W4A16, 32 rows, groups of 16": _matmul("int4", 32, 16, True, "bfloat16"),
        "W8A16, 32 rows, groups of 16": _matmul("int8", 32, 16, True, "bfloat16"),
        "W4A16, 8192 rows": _matmul("int4", 8192),
        "FP8, 8 rows": _matmul("float8", 8),
        "FP8, 8192 rows": _matmul("float8", 8192),
        "invariant, 8 rows": _matmul(None, 8),
        "invariant, 8192 rows": _matmul(None, 8192),
        "experts, 8 rows": _experts(None, 8, 2048),
        "experts, 48 rows, FP8": _experts("float8", 48, 2048),
        "experts, 64 rows, MXFP4, width 2880": _experts("mxfp4", 64, 2880, 32),
        "gated delta": _gated_delta(),
    }
)
