"""Where a GPU's time goes."""

import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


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
