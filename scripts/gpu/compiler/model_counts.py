"""Counts of the model's traffic and waits, read from steps that are compiled for H100s."""

import re
from typing import Any

from jaxinfer.config import EngineConfig
from scripts.gpu.compiler.steps import Step, compile_step

POOL_BYTES = 2 << 30
NUM_LAYERS = 2  # Every layer compiles alike.


def compile_layers(
    decode: bool,
    model: str = "llama-3.1-8b",
    overrides: dict[str, Any] | None = None,
    **settings: Any,
) -> Step:
    """Compiles the largest step of a model's first layers. The settings are those of `LLM`."""
    overrides = {"num_hidden_layers": NUM_LAYERS} | (overrides or {})
    config = EngineConfig(model=model, hf_overrides=overrides, **settings)
    return compile_step(config, decode, POOL_BYTES)


def all_reduce_bytes_per_element(**model: Any) -> int:
    """Returns the bytes of the widest dtype that a decode step on eight GPUs all-reduces."""
    hlo = compile_layers(True, tensor_parallel_size=8, **model).compiled.as_text()
    result_types = " ".join(re.findall(r" = (.*) all-reduce(?:-start)?\(", hlo))
    return max(int(bits) for bits in re.findall(r"[a-z](\d+)\[", result_types)) // 8


def sparse_host_loops(pattern: dict[str, Any] | None = None) -> float:
    """Counts the loops and conditionals of a sparse layer that wait for the host."""
    step = compile_layers(False, sparse_attention=pattern or {"pattern": "vertical_slash"})
    return count_host_waits(step.compiled.as_text()) / NUM_LAYERS


def count_host_waits(hlo: str) -> int:
    """The host reads a conditional's predicate, and a loop's unless XLA knows its trip count."""
    loops = re.findall(r" while\(.*", hlo)
    return sum("known_trip_count" not in loop for loop in loops) + hlo.count(" conditional(")
