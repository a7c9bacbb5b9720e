"""Checks the quantized matmul against its XLA version in float32, and times it against bf16."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.bench.machine import measure_ceilings
from pallas_kernels import BITS, Coding, PackedMatrices, matmul
from scripts.gpu.check import Rows
from scripts.gpu.check.batches import kernel_backend
from scripts.gpu.check.timing import repeated, seconds_per_call

# Each case has the arguments of `random_case`.
CASES: list[tuple[Coding, int, int, int, int, str]] = [
    ("int4", 1, 8192, 10240, 128, "bfloat16"),
    ("int4", 24, 3584, 8192, 32, "float16"),
    ("int4", 300, 1024, 960, 16, "bfloat16"),
    ("int8", 64, 4096, 4096, 64, "bfloat16"),
]
MAX_ERROR = {"bfloat16": 5e-3, "float16": 1e-3}  # It is relative. The kernel rounds each weight.


def against_xla(toy: bool) -> Rows:
    kernel = jax.jit(partial(matmul, backend=kernel_backend(toy)))
    for case in [("int4", 3, 256, 64, 64, "bfloat16")] if toy else CASES:
        x, matrices = random_case(*case)
        output, *repeats = (np.asarray(kernel(x, matrices)) for _ in range(2 if toy else 10))
        expected = np.asarray(jax.jit(matmul)(x.astype("float32"), matrices))
        errors = np.linalg.norm(output - expected, axis=1) / np.linalg.norm(expected, axis=1)
        error = float(errors.max())
        is_repeatable = all(np.array_equal(repeat, output) for repeat in repeats)
        ok = is_repeatable and error < MAX_ERROR[x.dtype.name]
        yield {"name": " ".join(map(str, case)), "error": error, "repeats": is_repeatable, "ok": ok}


def measure(toy: bool) -> Rows:
    """Times Llama-3.1-70B's largest matmul, which the goal is for, and Llama-3.1-8B's `down`."""
    bandwidth, _ = measure_ceilings()
    dense_matmul = partial(jnp.dot, preferred_element_type="float32")
    kernel = partial(matmul, backend=kernel_backend(toy))
    largest = (128, 64) if toy else (8192, 57344)
    cases = [(1, largest)]
    if not toy:
        cases += [(16, largest), (64, largest), (256, largest), (1, (14336, 4096))]
    for tokens, shape in cases:
        x, matrices = random_case("int4", tokens, *shape, 128, "bfloat16")
        dense = jax.random.normal(jax.random.key(0), shape, "bfloat16")
        times = seconds_per_call(
            {"kernel": repeated(kernel, x, matrices), "bf16": repeated(dense_matmul, x, dense)}
        )
        num_bytes = sum(array.nbytes for array in jax.tree.leaves(matrices))
        yield {
            "name": f"4 bits, {tokens} tokens, {shape[0]} x {shape[1]}",
            "goal": "w4a16" if shape == largest and tokens <= 16 else None,
            "ms": 1e3 * times["kernel"],
            "times_bf16": times["bf16"] / times["kernel"],
            "of_copy_bandwidth": num_bytes / times["kernel"] / bandwidth,
        }


def random_case(
    coding: Coding, tokens: int, inputs: int, outputs: int, group_size: int, dtype: str
) -> tuple[jax.Array, PackedMatrices]:
    """Return random activations, and a stack of one quantized matrix with zero points."""
    keys = jax.random.split(jax.random.key(0), 4)
    bits = BITS[coding]
    scales_shape = 1, inputs // group_size, outputs
    return jax.random.normal(keys[0], (tokens, inputs), dtype), PackedMatrices(
        jax.random.bits(keys[1], (1, inputs * bits // 16, outputs), "uint16"),
        jax.random.uniform(keys[2], scales_shape, dtype, 0.001, 0.01),
        jax.random.randint(keys[3], scales_shape, 0, 1 << bits).astype(dtype),
        coding,
    )
