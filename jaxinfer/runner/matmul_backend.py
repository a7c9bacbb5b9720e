"""Choosing between the Pallas kernel and the XLA version of the matmuls that have both."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.model.mlps.experts import has_experts
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.attention_backend import fault_against_xla
from pallas_kernels import (
    BITS,
    Backend,
    Coding,
    Matrices,
    PackedMatrices,
    RowTiles,
    grouped_matmul,
    matmul,
    why_no_kernels_for,
    why_not_on,
)

logger = logging.getLogger(__name__)

OUTPUTS = 128
CHECK_NOTICE = (
    'checking the matmul kernel; if the process dies here, attention_backend="xla" skips the '
    "kernels and this check"
)


class Form(NamedTuple):
    """A form of the kernel that the start-up check runs."""

    coding: Coding | None
    rows: int  # Of a tile, if it is grouped.
    group_size: int = 128
    has_zeros: bool = False
    is_grouped: bool = False
    inputs: int = 1280  # These take every pipeline round its ring of stages.

    def __str__(self) -> str:
        return f"{'grouped ' if self.is_grouped else ''}{self.coding or 'dense'}"


QUANTIZED_FORMS = (
    Form("int4", 3),
    Form("int4", 130, 64, has_zeros=True),
    Form("int8", 40, 16, has_zeros=True),
    Form("float8", 72),
    Form("mxfp4", 8, 32, inputs=1344),  # This is no multiple of 128.
)
EXPERT_FORMS = (Form(None, 8, is_grouped=True), Form(None, 128, is_grouped=True))
QUANTIZED_EXPERT_FORMS = (
    Form("int4", 8, is_grouped=True),
    Form("float8", 96, is_grouped=True),
    Form("mxfp4", 32, 32, is_grouped=True, inputs=1344),
)
INVARIANT_FORMS = (Form(None, 8), Form(None, 256))


def forms_for(spec: ModelSpec, is_quantized: bool, deterministic: bool) -> list[Form]:
    """Returns the forms that such an engine may run. Other dense matmuls are always XLA's."""
    forms: list[Form] = []
    if is_quantized:
        forms += QUANTIZED_FORMS
    if deterministic:
        forms += INVARIANT_FORMS
    if has_experts(spec):
        forms += QUANTIZED_EXPERT_FORMS if is_quantized else EXPERT_FORMS
    return forms


def choose_matmul_backend(
    requested: str, forms: Sequence[Form], dtype: str, device: Any
) -> Backend:
    """`requested` is `attention_backend`, whose own choice has refused what cannot run."""
    on_cpu = device.platform == "cpu"
    if requested == "xla" or not forms:
        return "xla"
    if requested == "pallas":
        return "interpret" if on_cpu else "mosaic"
    if on_cpu:
        return "xla"
    obstacle = why_no_kernels_for(dtype) or why_not_on(device)
    if not obstacle:
        logger.warning(CHECK_NOTICE)  # A bad TMA descriptor aborts the process.
        obstacle = matmul_fault(forms, dtype, "mosaic", device)
    if obstacle:
        logger.warning("matmuls run on XLA, not on the Pallas kernel: %s", obstacle)
        return "xla"
    return "mosaic"


def matmul_fault(forms: Sequence[Form], dtype: str, backend: Backend, device: Any) -> str | None:
    """Runs the kernel on random input, and says how it differs from XLA, if it does."""
    rng = np.random.default_rng(0)
    kind = jnp.dtype(dtype)
    for form in forms:
        matrices = _random_matrices(rng, form, kind)
        num_rows = form.rows * (3 if form.is_grouped else 1)
        x = rng.standard_normal((num_rows, form.inputs)).astype(kind)
        operation = (
            _gated_experts if form.is_grouped else partial(matmul, batch_invariant=not form.coding)
        )
        run = jax.jit(operation, static_argnames="backend")
        if fault := fault_against_xla(run, jax.device_put((x, matrices), device), backend):
            return f"the {form} kernel {fault}"
    return None


def _gated_experts(x: jax.Array, matrices: Matrices, backend: Backend) -> jax.Array:
    """Of the three tiles, the last is unused."""
    tiles = RowTiles(jnp.array([1, 1, 2]), jnp.array([0, 2, 2]))
    bias = (jnp.arange(3 * OUTPUTS).reshape(3, OUTPUTS) % 7 / 8).astype(x.dtype)

    def gate(gate: jax.Array, up: jax.Array) -> jax.Array:
        # The results stay small, so that rounding them to 16 bits is within the tolerance.
        return jax.nn.silu(gate) * up / 16

    y = grouped_matmul(x, matrices, tiles, backend, bias=bias, gate=gate, result_dtype=x.dtype)
    return y[: len(x) * 2 // 3]


def _random_matrices(rng: np.random.Generator, form: Form, dtype: np.dtype) -> Any:
    """Returns matrices whose outputs are about 1."""
    stack = 3 if form.is_grouped else 1
    size = form.inputs**-0.5
    if form.coding is None:
        return (size * rng.standard_normal((stack, form.inputs, OUTPUTS))).astype(dtype)
    bits = BITS[form.coding]
    words = rng.integers(1 << 16, size=(stack, form.inputs * bits // 16, OUTPUTS), dtype=np.uint16)
    if form.coding == "float8":
        words &= 0xFEFE  # This leaves no NaN.
    by_group = (stack, form.inputs // form.group_size, OUTPUTS)
    scales = rng.uniform(0.5, 2, by_group) * size / 2 ** (bits - 1)
    zeros: Any = rng.integers(1 << bits, size=by_group).astype(dtype) if form.has_zeros else None
    scales_dtype = np.float32 if form.coding == "float8" else dtype
    return PackedMatrices(words, scales.astype(scales_dtype), zeros, form.coding)  # type: ignore[arg-type]
