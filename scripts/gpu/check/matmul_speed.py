"""Times the quantized and the batch-invariant matmuls against cuBLAS in bf16."""

from functools import cache, partial

import jax.numpy as jnp
from jax import Array

from jaxinfer.bench.machine import measure_ceilings
from jaxinfer.runner.shapes import SMALLEST_GPU_DECODE
from pallas_kernels import Backend, Coding, Matrices, PackedMatrices, matmul
from scripts.gpu.check import Rows
from scripts.gpu.check.batches import kernel_backend
from scripts.gpu.check.matrices import Layer, bytes_of, random_activations, random_matrices
from scripts.gpu.check.timing import repeated, seconds_per_call

LARGEST = (8192, 57344)  # Llama-3.1-70B's `gate_up`
DOWN = (14336, 4096)  # Llama-3.1-8B's `down`
TOY_SHAPE = (128, 64)
# Without these, XLA may run a matmul kernel of its own.
CUBLAS_ONLY = {"xla_gpu_enable_triton_gemm": False}

# Each case has its tokens, its shape, and the line of the table for each coding that it times.
Case = tuple[int, tuple[int, int], dict[Coding | None, str | None]]
DECODE_GOALS: dict[Coding | None, str | None] = {"int4": "w4a16", "float8": "fp8"}
PREFILL_GOALS: dict[Coding | None, str | None] = {
    "int4": "prefill",
    "int8": "prefill",
    "float8": "prefill",
    "mxfp4": "prefill",
    None: "invariant",
}
CASES: list[Case] = [
    (1, LARGEST, DECODE_GOALS),
    (16, LARGEST, DECODE_GOALS),
    (16, DOWN, dict.fromkeys(PREFILL_GOALS) | {None: "invariant"}),
    (64, DOWN, dict.fromkeys(DECODE_GOALS)),
    (256, DOWN, dict.fromkeys(DECODE_GOALS) | {None: "invariant"}),
    (8192, DOWN, PREFILL_GOALS),
]
TOY_CASES: list[Case] = [(1, TOY_SHAPE, DECODE_GOALS | {"mxfp4": "prefill", None: "invariant"})]


def measure(toy: bool) -> Rows:
    bandwidth, _ = measure_ceilings()
    kernel = partial(kernel_matmul, backend=kernel_backend(toy))
    weights_of = cache(random_matrices)
    for num_tokens, shape, goals in TOY_CASES if toy else CASES:
        dense = Layer(None, *shape)
        layers = {
            dense._replace(coding=coding, group_size=32 if coding == "mxfp4" else 128): goal
            for coding, goal in goals.items()
        }
        x = random_activations(dense, num_tokens)
        contenders = {str(layer): repeated(kernel, x, weights_of(layer)) for layer in layers}
        contenders["cublas"] = repeated(library_matmul, x, weights_of(dense), options=CUBLAS_ONLY)
        times = seconds_per_call(contenders)
        for layer, goal in layers.items():
            seconds = times[str(layer)]
            yield {
                "name": f"{num_tokens} tokens, {layer}",
                "goal": goal,
                "ms": 1e3 * seconds,
                "times_bf16": times["cublas"] / seconds,
                "of_copy_bandwidth": bytes_of(weights_of(layer)) / seconds / bandwidth,
                "TFLOP/s": 2 * num_tokens * layer.inputs * layer.outputs / seconds / 1e12,
            }


def kernel_matmul(x: Array, matrices: Matrices, *, backend: Backend) -> Array:
    """Dense weights are multiplied batch-invariantly, since only then does an engine use this."""
    is_dense = not isinstance(matrices, PackedMatrices)
    y = matmul(x, matrices, backend, batch_invariant=is_dense, result_dtype=x.dtype)
    return y.astype(x.dtype)


def library_matmul(x: Array, matrices: Array) -> Array:
    # The engine pads its steps like this too. XLA would turn a lone row's matmul into a reduction.
    padded = jnp.pad(x, ((0, max(0, SMALLEST_GPU_DECODE - len(x))), (0, 0)))
    return padded @ matrices[0]
