"""A device's own ceilings."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.bench.timing import time_in_turns

# The side of a matmul, and the bytes that are moved: far more than the caches hold.
CPU_SIZES, GPU_SIZES = (1024, 512 << 20), (8192, 2 << 30)


class Ceilings(NamedTuple):
    bytes_per_second: float
    operations_per_second: float


def measure_ceilings(dtype: str = "bfloat16") -> Ceilings:
    """The best seen on the default device: of reading and of updating an array, and of matmuls
    in `dtype` and, on a CPU, in float32."""
    on_cpu = jax.default_backend() == "cpu"
    side, size = CPU_SIZES if on_cpu else GPU_SIZES
    arrays = [jnp.ones((size // 4096, 1024), jnp.float32)]
    negate, read = jax.jit(jnp.negative, donate_argnums=0), jax.jit(partial(jnp.sum, axis=1))

    def update() -> jax.Array:
        arrays[0] = negate(arrays[0])
        return arrays[0]

    moves = time_in_turns({"update": update, "read": lambda: read(arrays[0])}, min)
    matrix = jax.random.normal(jax.random.key(0), (side, side))  # a GPU multiplies zeros faster
    dot = jax.jit(
        partial(
            jnp.dot,
            precision="highest" if dtype == "float32" else None,
            preferred_element_type="float32",
        )
    )
    kinds = [dtype, "float32"] if on_cpu else [dtype]
    matmuls = time_in_turns({kind: partial(dot, *[matrix.astype(kind)] * 2) for kind in kinds}, min)
    bandwidth = max(2 * size / moves["update"], size / moves["read"])
    return Ceilings(bandwidth, 2 * side**3 / min(matmuls.values()))
