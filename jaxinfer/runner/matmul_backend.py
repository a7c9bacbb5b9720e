"""Choosing between the Pallas kernel and the XLA version of the quantized matmul."""

import logging
from typing import Any

import jax
import numpy as np

from jaxinfer.runner.attention_backend import fault_against_xla
from pallas_kernels import (
    BITS,
    Backend,
    PackedMatrices,
    quantized_matmul,
    why_no_kernels_for,
    why_not_on,
)

logger = logging.getLogger(__name__)


def choose_matmul_backend(requested: str, dtype: str, device: Any) -> Backend:
    """`requested` is `attention_backend`, whose own choice has refused what cannot run."""
    on_cpu = device.platform == "cpu"
    if requested == "pallas":
        return "interpret" if on_cpu else "mosaic"
    if requested == "xla" or on_cpu:
        return "xla"
    obstacle = why_no_kernels_for(dtype) or why_not_on(device)
    if obstacle := obstacle or matmul_fault(dtype, "mosaic", device):
        logger.warning("quantized matmuls run on XLA, not on the Pallas kernel: %s", obstacle)
        return "xla"
    return "mosaic"


def matmul_fault(dtype: str, backend: Backend, device: Any) -> str | None:
    """Runs the kernel on random input, and says how it differs from XLA, if it does."""
    rng = np.random.default_rng(0)
    inputs = 1024
    kind = jax.numpy.dtype(dtype)
    run = jax.jit(quantized_matmul, static_argnames="backend")
    cases: list[Any] = [
        ("int4", 3, 128, 128, False),
        ("int4", 130, 128, 64, True),
        ("int8", 40, 64, 16, True),
    ]
    for coding, tokens, outputs, group_size, has_zeros in cases:
        bits = BITS[coding]
        by_group = (2, inputs // group_size, outputs)
        matrices = PackedMatrices(
            rng.integers(1 << 16, size=(2, inputs * bits // 16, outputs), dtype=np.uint16),
            (rng.uniform(0.1, 0.3, by_group) / (1 << bits)).astype(kind),  # type: ignore[arg-type]
            rng.integers(1 << bits, size=by_group).astype(kind) if has_zeros else None,
            coding,
        )
        x = rng.standard_normal((tokens, inputs)).astype(kind)
        placed = jax.device_put((x, matrices, np.int32(1)), device)
        if fault := fault_against_xla(run, placed, backend):
            return f"the {coding} kernel {fault}"
    return None
