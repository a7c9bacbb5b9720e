"""Times functions that launch work on a device."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

ROUNDS = 5
ROUND_SECONDS = 0.02


def time_in_turns(
    contenders: Mapping[str, Callable[[], Any]],
    summarize: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """Returns the seconds that one call of each contender takes.

    The contenders take turns, so that a busy machine slows them alike. Within a turn the calls are
    launched back to back, which hides the host's time.
    """

    def seconds(run: Callable[[], Any], num_calls: int) -> float:
        start = time.perf_counter()
        for _ in range(num_calls):
            result = run()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / num_calls

    calls_per_round = {}
    for name, run in contenders.items():
        seconds(run, 1)  # The first call compiles.
        calls_per_round[name] = 1 + int(ROUND_SECONDS / seconds(run, 1))
    rounds = [
        {name: seconds(run, calls_per_round[name]) for name, run in contenders.items()}
        for _ in range(ROUNDS)
    ]
    return {name: summarize([times[name] for times in rounds]) for name in contenders}
