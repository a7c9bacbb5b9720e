"""The parts of gpu_check.py, the most valuable first."""

from typing import NamedTuple


class Part(NamedTuple):
    function: str  # as module:name; it takes `toy`, and yields a row for each result
    # An estimate for an H100 and 16 cores, with nothing in the compilation cache. A part starts
    # only if this much of the run is left, and is stopped after twice as long. That limit must fit
    # into a default run, or a part that hangs would count as unfinished and come first every time.
    seconds: int
    is_timed: bool = True  # so it needs the GPU to itself


def _check(function: str, seconds: int) -> Part:
    return Part(function, seconds, is_timed=False)


PARTS = {
    "llama": _check("gpu_parts.engine:llama", 120),
    "decode-kernel": _check("gpu_parts.kernels:decode", 90),
    "prefill-kernel": _check("gpu_parts.kernels:prefill", 90),
    "sparse-kernel": _check("gpu_parts.kernels:sparse", 90),
    "line-mass-kernel": _check("gpu_parts.kernels:line_masses", 90),
    "products": _check("gpu_parts.products:against_xla", 60),
    "gemma": _check("gpu_parts.engine:gemma", 120),
    "mixtral": _check("gpu_parts.engine:mixtral", 120),
    "float32": _check("gpu_parts.engine:float32", 90),
    "sparse": _check("gpu_parts.engine:sparse", 180),
    "invariance": _check("gpu_parts.engine:invariance", 120),
    "attention-speed": Part("gpu_parts.attention_speed:measure", 70),
    # Its warm-up fills the compilation cache for the next part.
    "offline": Part("gpu_parts.offline:measure", 270),
    "engine-speed": Part("gpu_parts.engine_speed:dense", 200),
    "mixed-batch": Part("gpu_parts.engine_speed:mixed_batch", 90),
    "product-speed": Part("gpu_parts.products:measure", 60),
    "sparse-speed": Part("gpu_parts.sparse_speed:measure", 90),
    "experts": Part("gpu_parts.engine_speed:experts", 260),
    "deterministic": Part("gpu_parts.engine_speed:deterministic", 120),
    "tiles": Part("gpu_parts.tiles:measure", 270),
}
