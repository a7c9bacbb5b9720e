"""Timing asynchronous work."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

ROUNDS = 5
ROUND_SECONDS = 0.02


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
