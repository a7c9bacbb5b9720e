"""The quantised product: against its XLA version in float32, and beside the bf16 product."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from gpu_parts import Rows
from gpu_parts.batches import kernel_backend
from jaxinfer.bench.machine import measure_ceilings
from jaxinfer.bench.timing import time_in_turns
from pallas_kernels import BITS, Coding, PackedMatrices, packed_product

# Coding, tokens, inputs, outputs, group size, dtype.
CASES: list[tuple[Coding, int, int, int, int, str]] = [
    ("int4", 1, 8192, 10240, 128, "bfloat16"),
    ("int4", 24, 3584, 8192, 32, "float16"),
    ("int4", 300, 1024, 960, 16, "bfloat16"),
    ("int8", 64, 4096, 4096, 64, "bfloat16"),
]
MAX_ERROR = {"bfloat16": 5e-3, "float16": 1e-3}  # relative; the kernel rounds each weight


def against_xla(toy: bool) -> Rows:
    kernel = jax.jit(partial(packed_product, backend=kernel_backend(toy)))
    for case in [("int4", 3, 256, 64, 64, "bfloat16")] if toy else CASES:
        x, matrices = random_case(*case)
        found, *repeats = (np.asarray(kernel(x, matrices)) for _ in range(2 if toy else 10))
        expected = np.asarray(jax.jit(packed_product)(x.astype("float32"), matrices))
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        error, same = float(errors.max()), all(np.array_equal(r, found) for r in repeats)
        ok = same and error < MAX_ERROR[x.dtype.name]
        yield {"name": " ".join(map(str, case)), "error": error, "repeats": same, "ok": ok}


def measure(toy: bool) -> Rows:
    """Llama-3.1-70B's largest product, which is too large to stay in the L2 cache."""
    bandwidth, _ = measure_ceilings()
    inputs, outputs = (128, 64) if toy else (8192, 57344)
    dense = jax.random.normal(jax.random.key(0), (inputs, outputs), "bfloat16")
    plain = jax.jit(partial(jnp.dot, preferred_element_type="float32"))
    kernel, xla = (
        jax.jit(partial(packed_product, backend=b)) for b in (kernel_backend(toy), "xla")
    )
    for tokens in [1] if toy else [1, 16, 64, 256, 512]:
        x, matrices = random_case("int4", tokens, inputs, outputs, 128, "bfloat16")
        times = time_in_turns(
            {
                "kernel": partial(kernel, x, matrices),
                "xla": partial(xla, x, matrices),
                "bf16": partial(plain, x, dense),
            }
        )
        held = sum(array.nbytes for array in jax.tree.leaves(matrices))
        yield {
            "name": f"4 bits, {tokens} tokens",
            "ms": 1e3 * times["kernel"],
            "times_bf16": times["bf16"] / times["kernel"],
            "times_xla": times["xla"] / times["kernel"],
            "of_copy_bandwidth": held / times["kernel"] / bandwidth,
        }


def random_case(
    coding: Coding, tokens: int, inputs: int, outputs: int, group_size: int, dtype: str
) -> tuple[jax.Array, PackedMatrices]:
    keys, bits = jax.random.split(jax.random.key(0), 4), BITS[coding]
    by_group = 1, inputs // group_size, outputs
    return jax.random.normal(keys[0], (tokens, inputs), dtype), PackedMatrices(
        jax.random.bits(keys[1], (1, inputs * bits // 16, outputs), "uint16"),
        jax.random.uniform(keys[2], by_group, dtype, 0.001, 0.01),
        jax.random.randint(keys[3], by_group, 0, 1 << bits).astype(dtype),
        coding,
    )
