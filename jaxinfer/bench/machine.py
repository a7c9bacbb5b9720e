"""Measures the memory bandwidth and the matmul rate that a device can reach."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.bench.timing import time_in_turns

# Each has the side of a square matmul, and the bytes to move: far more than the caches hold.
CPU_SIZES = (1024, 512 << 20)
GPU_SIZES = (8192, 2 << 30)


class Ceilings(NamedTuple):
    """The two roofs of one device's roofline model."""

    bytes_per_second: float
    operations_per_second: float


def measure_ceilings(dtype: str = "bfloat16") -> Ceilings:
    """Returns the best rates seen on the default device, with matmuls in `dtype`."""
    on_cpu = jax.default_backend() == "cpu"
    side, num_bytes = CPU_SIZES if on_cpu else GPU_SIZES
    return Ceilings(_measure_bandwidth(num_bytes), _measure_flops(side, dtype, on_cpu))


def _measure_bandwidth(num_bytes: int) -> float:
    """Takes the faster of reading an array and of updating it in place."""
    array = jnp.ones((num_bytes // 4096, 1024), jnp.float32)
    negate = jax.jit(jnp.negative, donate_argnums=0)
    sum_rows = jax.jit(partial(jnp.sum, axis=1))

    def update() -> jax.Array:
        nonlocal array
        array = negate(array)
        return array

    seconds = time_in_turns({"update": update, "read": lambda: sum_rows(array)}, min)
    return max(2 * num_bytes / seconds["update"], num_bytes / seconds["read"])


def _measure_flops(side: int, dtype: str, on_cpu: bool) -> float:
    """A CPU may be faster in float32, so there that is tried too."""
    # The values are random, because a GPU multiplies zeros faster.
    matrix = jax.random.normal(jax.random.key(0), (side, side))
    precision = "highest" if dtype == "float32" else None
    matmul = jax.jit(partial(jnp.dot, precision=precision, preferred_element_type="float32"))
    contenders = {}
    for name in [dtype, "float32"] if on_cpu else [dtype]:
        operand = matrix.astype(name)
        contenders[name] = partial(matmul, operand, operand)
    return 2 * side**3 / min(time_in_turns(contenders, min).values())
