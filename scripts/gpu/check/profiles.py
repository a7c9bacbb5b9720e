"""Shows where a GPU's time goes: by the step's named scopes, and by kernel."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

SCOPES = {
    "inputs",
    "embedding",
    "norm",
    "qkv",
    "rope",
    "attention",
    "kv_write",
    "attention_plan",
    "attention_kernel",
    "attention_merge",
    "attention_xla",
    "sparse_selection",
    "output_projection",
    "mlp",
    "router",
    "experts",
    "outputs",
    "lm_head",
    "sample",
    "logprobs",
}
NUM_KERNELS = 40
KERNEL_NAME_CHARACTERS = 80


def profile(run: Callable[[], Any]) -> dict[str, Any]:
    """Trace one call. XLA launches a CUDA graph's kernels singly then, each with its label."""
    with tempfile.TemporaryDirectory() as folder:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(run())
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    return summarize(trace)


def summarize(trace: jax.profiler.ProfileData) -> dict[str, Any]:
    """Returns the microseconds of each scope and of the busiest kernels, the longest first."""
    by_scope: Counter[str] = Counter()
    by_kernel: Counter[tuple[str, str]] = Counter()
    launches: Counter[tuple[str, str]] = Counter()
    for event in _launches(trace):
        scope = _scope_of(dict(event.stats))
        kernel = scope, event.name[:KERNEL_NAME_CHARACTERS]
        by_scope[scope] += int(event.duration_ns)
        by_kernel[kernel] += int(event.duration_ns)
        launches[kernel] += 1
    return {
        "scopes": {scope: nanoseconds // 1000 for scope, nanoseconds in by_scope.most_common()},
        "kernels": [
            {
                "scope": scope,
                "kernel": name,
                "launches": launches[scope, name],
                "microseconds": nanoseconds // 1000,
            }
            for (scope, name), nanoseconds in by_kernel.most_common(NUM_KERNELS)
        ],
    }


def _launches(trace: jax.profiler.ProfileData) -> Iterator[Any]:
    for plane in trace.planes:
        if plane.name.startswith("/device:GPU"):
            for line in plane.lines:
                if line.name.startswith("Stream"):
                    yield from line.events


def _scope_of(stats: dict[str, Any]) -> str:
    """Returns the innermost named scope, or outside them all the program's name."""
    # A transformation wraps a scope's name, as in "vmap(norm)".
    words = re.findall(r"\w+", str(stats.get("name", "")))
    scopes = [word for word in words if word in SCOPES]
    return scopes[-1] if scopes else str(stats.get("hlo_module", "other"))
