"""Counts of what experts, quantized weights and determinism cost, from steps compiled for H100s."""

import functools
import re
from typing import Any

from jaxinfer.config import EngineConfig
from jaxinfer.runner.shapes import StepShapes
from scripts.gpu.compiler.gpus import CARDS
from scripts.gpu.compiler.kernels import KERNELS, compile_kernel, loop_instructions
from scripts.gpu.compiler.model_counts import POOL_BYTES
from scripts.gpu.compiler.steps import Step, compile_step

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
W4 = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
# A count for decode is the worst of these numbers of sequences.
DECODE_ROWS = (1, 32, 256)
NUM_LAYERS = 3  # So many are enough to count a layer's launches.


@functools.cache
def _step(model: str, method: str | None, rows: int, decode: bool = True) -> Step:
    overrides: dict[str, Any] = {"num_hidden_layers": NUM_LAYERS}
    if method:
        overrides["quantization_config"] = {"fp8": FP8, "w4": W4}[method]
    config = EngineConfig(model=model, hf_overrides=overrides)
    return compile_step(config, decode, POOL_BYTES, rows=rows)


def moe_loops() -> int:
    """Counts the loops and conditionals in Qwen3-30B-A3B's decode steps and its largest prefill."""
    steps = [_step("qwen3-30b-a3b", None, rows) for rows in DECODE_ROWS]
    steps.append(_step("qwen3-30b-a3b", None, 8192, decode=False))
    return sum(count_loops(step) for step in steps)


def count_loops(step: Step) -> int:
    return len(re.findall(r" (?:while|conditional)\(", step.compiled.as_text()))


def moe_launches_per_layer() -> float:
    return max(_step("qwen3-30b-a3b", None, rows).launches_per_layer() for rows in DECODE_ROWS)


def w4_launches_per_layer() -> float:
    return max(_step("llama-3.1-8b", "w4", rows).launches_per_layer() for rows in DECODE_ROWS)


def fp8_weight_copies() -> int:
    """Counts what XLA computes from packed weights, in a decode step and in the largest prefill."""
    steps = _step("llama-3.1-8b", "fp8", 1), _step("llama-3.1-8b", "fp8", 8192, decode=False)
    return sum(len(step.packed_weight_readers()) for step in steps)


def w4_loop_instructions() -> int:
    """One turn of this kernel's loop takes 128 x 128 weights of four bits, which is 8 KB."""
    return loop_instructions(compile_kernel(CARDS["h100"], *KERNELS["W4A16"]).listing)


def deterministic_step_tokens() -> int:
    """Compiles the largest deterministic step, and returns its tokens if it has no library matmul.

    The order of such a matmul's sums could depend on the rows.
    """
    overrides = {"num_hidden_layers": 1}
    config = EngineConfig(model="llama-3.1-8b", hf_overrides=overrides, deterministic=True)
    shapes = StepShapes.from_config(config, 8192, on_cpu=False)
    hlo = compile_step(config, False, POOL_BYTES).compiled.as_text()
    has_library_matmul = re.search(r" dot\(|__cublas", hlo)
    return shapes.reference_tokens if has_library_matmul else shapes.max_tokens
