"""The parts of gpu_check.py, the most valuable first."""

from typing import NamedTuple


class Part(NamedTuple):
    """One check or measurement, which runs in a separate process."""

    function: str  # It is written as module:name.
    # This is an estimate for an H100 and 16 cores, with an empty compilation cache. A part starts
    # only if this much of the run is left, and is stopped after twice as long. That limit must fit
    # into a default run, or a part that hangs would count as unfinished and come first every time.
    seconds: int
    is_timed: bool = True  # A timed part needs the GPU to itself.


def _check(function: str, seconds: int) -> Part:
    return Part(function, seconds, is_timed=False)


PARTS = {
    "llama": _check("scripts.gpu.check.engine:llama", 120),
    "decode-kernel": _check("scripts.gpu.check.kernels:decode", 150),
    "prefill-kernel": _check("scripts.gpu.check.kernels:prefill", 150),
    "sparse-kernel": _check("scripts.gpu.check.kernels:sparse", 130),
    "line-mass-kernel": _check("scripts.gpu.check.kernels:line_masses", 90),
    "kv-cache-kernel": _check("scripts.gpu.check.kernels:kv_cache", 150),
    "products": _check("scripts.gpu.check.matmuls:against_xla", 120),
    "grouped-matmul": _check("scripts.gpu.check.matmuls:grouped", 120),
    "invariant-matmul": _check("scripts.gpu.check.matmuls:invariant", 90),
    "gated-delta": _check("scripts.gpu.check.gated_delta:check", 90),
    "gemma": _check("scripts.gpu.check.engine:gemma", 120),
    "mixtral": _check("scripts.gpu.check.engine:mixtral", 120),
    "float32": _check("scripts.gpu.check.engine:float32", 90),
    "sparse": _check("scripts.gpu.check.engine:sparse", 180),
    "invariance": _check("scripts.gpu.check.engine:invariance", 200),
    "invariant-kernel": _check("scripts.gpu.check.kernels:invariant", 260),
    "attention-speed": Part("scripts.gpu.check.attention_speed:measure", 70),
    "expert-speed": Part("scripts.gpu.check.expert_speed:measure", 70),
    "product-speed": Part("scripts.gpu.check.matmul_speed:measure", 100),
    # Its warm-up fills the compilation cache for the next part.
    "offline": Part("scripts.gpu.check.offline:measure", 270),
    "engine-speed": Part("scripts.gpu.check.engine_speed:dense", 200),
    "mixed-batch": Part("scripts.gpu.check.engine_speed:mixed_batch", 90),
    "sparse-speed": Part("scripts.gpu.check.sparse_speed:measure", 90),
    "deterministic": Part("scripts.gpu.check.engine_speed:deterministic", 200),
    "experts": Part("scripts.gpu.check.engine_speed:experts", 260),
    "gated-delta-speed": Part("scripts.gpu.check.gated_delta:measure", 90),
    "ragged-dot": Part("scripts.gpu.check.expert_speed:against_ragged_dot", 70),
    "tiles": Part("scripts.gpu.check.tiles:measure", 270),
}
# Names that stand for several parts on the command line.
GROUPS = {"kernels": [name for name in PARTS if name.endswith("-kernel")]}
