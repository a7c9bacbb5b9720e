"""Finds out whether an engine fell back to a slower path."""

from typing import Any

from jaxinfer import LLM
from jaxinfer.model.mlps.experts import has_experts
from jaxinfer.runner.step_inputs import StepShape, every_bucket

LARGEST_GPU_STEP = 8192  # This is the default of `max_num_batched_tokens`.


def lacks_matmul_kernel(llm: LLM) -> bool:
    """Whether an unquantized engine has matmuls for the kernel, and runs them on XLA."""
    wants_kernel = llm.config.deterministic or has_experts(llm._engine.layout.spec)
    return wants_kernel and llm.stats().matmul_backend == "xla"


def largest_step(llm: LLM) -> int:
    return llm._engine.layout.shapes.max_tokens


def kept_steps(llm: LLM) -> dict[str, Any]:
    """Have a deterministic engine probe every bucket, and say which it kept and replaced."""
    (runner,) = llm._engine.runners.values()
    shapes = {bucket: runner._shape_for(bucket) for bucket in sorted(every_bucket(runner.shapes))}
    kept = [bucket for bucket, shape in shapes.items() if shape == StepShape(bucket)]
    return {
        "decode": [bucket.tokens for bucket in kept if bucket.kind == "decode"],
        "prefill": [bucket.tokens for bucket in kept if bucket.kind == "prefill"],
        "replaced": {
            _name(StepShape(bucket)): _name(shape)
            for bucket, shape in shapes.items()
            if bucket not in kept
        },
    }


def _name(shape: StepShape) -> str:
    name = f"{shape.bucket.kind} of {shape.bucket.tokens}"
    return name if shape.decodes_apart else f"{name}, with decodes as chunks"
