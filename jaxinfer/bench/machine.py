"""Timing asynchronous work, and a device's own ceilings."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

ROUNDS = 5
ROUND_SECONDS = 0.02
# The side of a product, and the bytes that are moved: far more than the caches hold.
CPU_SIZES, GPU_SIZES = (1024, 512 << 20), (8192, 2 << 30)


class Ceilings(NamedTuple):
    bytes_per_second: float
    operations_per_second: float


def time_in_turns(
    contenders: Mapping[str, Callable[[], Any]],
    summarise: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """Seconds a call. Each contender launches back to back, which hides the host's time."""

    def seconds(run: Callable[[], Any], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = run()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / count

    counts = {}
    for name, run in contenders.items():
        seconds(run, 1)
        counts[name] = 1 + int(ROUND_SECONDS / seconds(run, 1))
    rounds = [
        {name: seconds(run, counts[name]) for name, run in contenders.items()}
        for _ in range(ROUNDS)
    ]
    return {name: summarise([times[name] for times in rounds]) for name in contenders}


def measure_ceilings(dtype: str = "bfloat16") -> Ceilings:
    """The best seen on the default device: of reading and of updating an array, and of products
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
    products = time_in_turns(
        {kind: partial(dot, *[matrix.astype(kind)] * 2) for kind in kinds}, min
    )
    bandwidth = max(2 * size / moves["update"], size / moves["read"])
    return Ceilings(bandwidth, 2 * side**3 / min(products.values()))
