"""Counts what a step of Llama-3.1-8B, or of Qwen3-30B-A3B, costs on an H100. It needs no GPU.

python -m scripts.gpu.report [COUNT ...]

Each count comes from the compiler's output, or from the real scheduler and runner.
"""

import argparse
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from jaxinfer import SamplingParams
from jaxinfer.config import EngineConfig
from jaxinfer.runner.host_memory import GIB
from scripts.gpu import step_counts
from scripts.gpu.compiler import attention_counts, matmul_counts, model_counts, sampler, steps

OUTPUT = Path("gpu-report.json")


class Count(NamedTuple):
    """A cost that can be measured without a GPU, and the most (or least) that it may be."""

    measure: Callable[[], float]
    limit: float
    is_minimum: bool = False


def sampler_passes() -> float:
    return sampler.sampler_passes(SamplingParams(top_k=50, top_p=0.9))


def deterministic_sorts() -> int:
    """Counts the sorts in a deterministic step of two layers, and in its sampler."""
    overrides = {"num_hidden_layers": 2}
    config = EngineConfig(model="llama-3.1-8b", deterministic=True, hf_overrides=overrides)
    step = steps.compile_step(config, decode=True, pool_bytes=2 * GIB).compiled.as_text()
    sampling, _ = sampler.compile_sampler(SamplingParams(), deterministic=True)
    return len(re.findall(r" sort\(|DeviceRadixSort", step + sampling))


_decode_step_counts = functools.cache(step_counts.decode_step_counts)

COUNTS = {
    "prefill_padding": Count(step_counts.prefill_padding, 1.1),
    "attention_imbalance": Count(attention_counts.attention_imbalance, 2),
    "sampler_passes": Count(sampler_passes, 20),
    "programs_per_step": Count(lambda: _decode_step_counts()[0], 2),
    "transfers_per_step": Count(lambda: _decode_step_counts()[1], 3),
    "warmup_programs": Count(step_counts.warmup_programs, 80),
    "deterministic_sorts": Count(deterministic_sorts, 0),
    "sparse_host_loops": Count(model_counts.sparse_host_loops, 0),
    "all_reduce_bytes_per_element": Count(model_counts.all_reduce_bytes_per_element, 2),
    "moe_loops": Count(matmul_counts.moe_loops, 0),
    "moe_launches_per_layer": Count(matmul_counts.moe_launches_per_layer, 26),
    "fp8_weight_copies": Count(matmul_counts.fp8_weight_copies, 0),
    "w4_launches_per_layer": Count(matmul_counts.w4_launches_per_layer, 14),
    "w4_loop_instructions": Count(matmul_counts.w4_loop_instructions, 350),
    "deterministic_step_tokens": Count(matmul_counts.deterministic_step_tokens, 8192, True),
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", help=f"print only some of {', '.join(COUNTS)}")
    options = parser.parse_args(arguments)
    if unknown := set(options.counts) - set(COUNTS):
        parser.error(f"no count is called {min(unknown)!r}; choose from {', '.join(COUNTS)}")
    report = {}
    missed = []
    print(f"JAX {jax.__version__}")
    for name in options.counts or COUNTS:
        measure, limit, is_minimum = COUNTS[name]
        found = measure()
        report[name] = round(found, 3)
        is_missed = found < limit if is_minimum else found > limit
        if is_missed:
            missed.append(name)
        bound = f"at {'least' if is_minimum else 'most'} {limit}"
        print(f"{name:30} {found:6.4g}  {'MISSED' if is_missed else 'ok'}, {bound}")
    if not options.counts:
        OUTPUT.write_text(json.dumps(report, indent=1) + "\n")
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    # Even beside a GPU, the engine's counts are taken on the CPU.
    jax.config.update("jax_platforms", "cpu")
    # A program for a described GPU cannot be loaded again, so it does not belong in the cache.
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    main()
