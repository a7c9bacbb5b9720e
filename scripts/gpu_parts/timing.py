"""Timing asynchronous work, and the card's own ceilings."""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax

ROUNDS = 5
ROUND_SECONDS = 0.02


def median_seconds(contenders: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """The contenders take turns. Each launches back to back, which hides the host's time."""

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
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}


def ceilings(toy: bool) -> tuple[float, float]:
    """Bytes read and written a second by a copy, and operations a second in a bf16 product."""
    side, copies = (256, 1) if toy else (8192, 16)
    matrix = jax.random.normal(jax.random.key(0), (side, side)).astype("bfloat16")
    large = jax.numpy.tile(matrix, (copies, 1))
    times = median_seconds(
        {"copy": large.copy, "product": partial(jax.jit(jax.numpy.dot), matrix, matrix)}
    )
    return 2 * large.nbytes / times["copy"], 2 * side**3 / times["product"]


def busiest_kernels(run: Callable[[], Any], count: int = 30) -> list[dict[str, Any]]:
    """What the GPU spends a call's time on."""
    nanoseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(run())
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for plane in trace.planes:
        for line in plane.lines if plane.name.startswith("/device:GPU") else ():
            for event in line.events if line.name.startswith("Stream") else ():
                nanoseconds[event.name[:80]] += int(event.duration_ns)
                launches[event.name[:80]] += 1
    return [
        {"kernel": name, "launches": launches[name], "microseconds": total // 1000}
        for name, total in nanoseconds.most_common(count)
    ]
