"""Checks each form of the matmul kernel against XLA in float32, and for batch invariance."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import Backend, Matrices, grouped_matmul, kernel_takes, matmul, sum_rows
from scripts.gpu.check import Rows
from scripts.gpu.check.batches import kernel_backend
from scripts.gpu.check.expert_layer import (
    TOY_EXPERTS,
    Experts,
    group_by_expert,
    swiglu,
    whole_layer,
)
from scripts.gpu.check.matrices import Layer, random_activations, random_choices, random_matrices

# Each layer has the tokens of a decode step and of a prefill step. The 2,880 of gpt-oss is an odd
# multiple of 64, so it takes shorter steps and narrower blocks.
CASES = {
    Layer("int4", 8192, 10240): (1, 2048),
    Layer("int4", 2880, 2880, 32, has_zeros=True, dtype="float16"): (24, 300),
    Layer("int8", 2880, 960, 16, has_zeros=True): (64, 1000),
    Layer("float8", 4096, 6144): (16, 2048),
    Layer("float8", 2880, 2880, 64, dtype="float16"): (3, 300),
    Layer("mxfp4", 2880, 5760, 32): (8, 1000),
    Layer(None, 2880, 2880): (16, 2048),
}
TOY_CASES = {
    Layer("int4", 256, 64, 64, has_zeros=True): (3,),
    Layer("int8", 64, 64, 16, has_zeros=True, dtype="float16"): (9,),
    Layer("float8", 128, 64): (9,),
    Layer("mxfp4", 192, 64, 32): (9,),
    Layer(None, 64, 64): (9,),
}

Routing = Literal["even", "most experts empty", "one expert"]


class GroupedCase(NamedTuple):
    layer: Layer
    num_experts: int
    top_k: int
    num_tokens: int
    has_bias: bool = False
    is_gated: bool = False

    def __str__(self) -> str:
        extras = ", bias" * self.has_bias + ", gate" * self.is_gated
        return f"{self.num_tokens} tokens, {self.num_experts} experts of {self.layer}{extras}"


GROUPED_CASES = [
    GroupedCase(Layer(None, 2048, 1536), 128, 8, 1, is_gated=True),
    GroupedCase(Layer(None, 2048, 1536), 128, 8, 2048, has_bias=True, is_gated=True),
    GroupedCase(Layer(None, 768, 2048, dtype="float16"), 128, 8, 32),
    GroupedCase(Layer("mxfp4", 2880, 5760, 32), 32, 4, 16, has_bias=True, is_gated=True),
    GroupedCase(Layer("mxfp4", 2880, 2880, 32), 32, 4, 1000, has_bias=True),
    GroupedCase(Layer("float8", 2048, 1536), 64, 8, 1000, is_gated=True),
    GroupedCase(Layer("int4", 4096, 2048, has_zeros=True), 8, 2, 40, is_gated=True),
    GroupedCase(Layer("int8", 1024, 1024, 64), 8, 2, 300, has_bias=True),
]
TOY_GROUPED_CASES = [GroupedCase(Layer("mxfp4", 64, 128, 32), 4, 2, 5, True, True)]
ROUTINGS: list[Routing] = ["even", "most experts empty", "one expert"]

INVARIANT_LAYERS = [Layer(None, 4096, 6144), Layer("float8", 4096, 6144), Layer("int4", 4096, 6144)]
TOY_INVARIANT_LAYERS = [Layer("int4", 256, 64)]
BATCH_SIZES = [1, 16, 300, 8192]
TOY_BATCH_SIZES = [1, 9]

# It is relative to the norm of a row. The kernel may round each weight, and a gate multiplies two
# such results.
MAX_ERROR = {"bfloat16": 5e-3, "float16": 1e-3}
GATED_ERROR_FACTOR = 2
STALE_ROW_PERIOD = 7


def against_xla(toy: bool) -> Rows:
    """Some rows are NaN, as a step's padding may be, and must not spread to the others."""
    backend = kernel_backend(toy)
    for layer, token_counts in (TOY_CASES if toy else CASES).items():
        matrices = random_matrices(layer)
        for num_tokens in token_counts:
            x = np.array(random_activations(layer, num_tokens))
            is_stale = np.arange(1, num_tokens + 1) % STALE_ROW_PERIOD == 0
            x[is_stale] = np.nan
            expected = jax.jit(_exact_matmul)(x, matrices)
            run = partial(jax.jit(partial(matmul, backend=backend)), x, matrices)
            row = _compare(toy, run, expected, ~is_stale, MAX_ERROR[layer.dtype])
            row["ok"] &= kernel_takes(matrices, backend)
            yield {"name": f"{num_tokens} tokens, {layer}"} | row


def grouped(toy: bool) -> Rows:
    """Rows that hold no token are NaN, and so are the experts that no token chose."""
    backend = kernel_backend(toy)
    for case in TOY_GROUPED_CASES if toy else GROUPED_CASES:
        layer = case.layer
        x = random_activations(layer, case.num_tokens)
        matrices = random_matrices(layer, case.num_experts)
        biases = np.random.default_rng(0).standard_normal((case.num_experts, layer.outputs))
        bias = biases.astype(layer.dtype) if case.has_bias else None
        kernel = jax.jit(partial(_grouped_among_nan, is_gated=case.is_gated, backend=backend))
        exact = jax.jit(partial(_exact_grouped_matmul, is_gated=case.is_gated))
        max_error = MAX_ERROR[layer.dtype] * (GATED_ERROR_FACTOR if case.is_gated else 1)
        for routing in ROUTINGS:
            choices = _route(case, routing)
            arrays = x, choices, matrices, bias
            row = _compare(toy, partial(kernel, *arrays), exact(*arrays), choices >= 0, max_error)
            row["ok"] &= kernel_takes(matrices, backend)
            yield {"name": f"{case}, {routing}"} | row


def invariant(toy: bool) -> Rows:
    """Checks that a row has the same bits in batches of every size."""
    backend = kernel_backend(toy)
    sizes = TOY_BATCH_SIZES if toy else BATCH_SIZES
    for layer in TOY_INVARIANT_LAYERS if toy else INVARIANT_LAYERS:
        multiply = partial(matmul, backend=backend, batch_invariant=True)
        x = random_activations(layer, sizes[-1])
        yield {"name": str(layer)} | _same_bits(sizes, multiply, [x], random_matrices(layer))

    experts = TOY_EXPERTS if toy else Experts()
    x = random_activations(experts.gate_up, sizes[-1])
    choices = random_choices(sizes[-1], experts.count, experts.top_k)
    run_layer = partial(whole_layer, backend=backend)
    weights = experts.random_weights()
    yield {"name": "grouped matmuls"} | _same_bits(sizes, run_layer, [x, choices], *weights)

    for width in [64] if toy else [128, 2880, 4096]:
        values = np.random.default_rng(0).standard_normal((sizes[-1], width), np.float32)
        add_up = partial(sum_rows, batch_invariant=True)
        yield {"name": f"sum_rows of {width}"} | _same_bits(sizes, add_up, [values])


def _route(case: GroupedCase, routing: Routing) -> np.ndarray:
    """All routings have one shape, and so share a program. A choice of -1 is no expert."""
    if routing == "even":
        return random_choices(case.num_tokens, case.num_experts, case.top_k)
    if routing == "most experts empty":
        # The first expert and the last are among the empty ones.
        used = np.linspace(1, case.num_experts - 2, case.top_k).astype(np.int32)
        return used[random_choices(case.num_tokens, case.top_k, case.top_k)]
    choices = np.full((case.num_tokens, case.top_k), -1, np.int32)
    choices[:, 0] = case.num_experts - 1
    return choices


def _grouped_among_nan(
    x: Array,
    choices: Array,
    matrices: Matrices,
    bias: Array | None,
    *,
    is_gated: bool,
    backend: Backend,
) -> Array:
    """Return the kernel's result for each choice, [tokens, top_k, outputs]."""
    is_chosen = (choices[:, :, None] == jnp.arange(matrices.shape[0])).any(axis=(0, 1))

    def spoil_unchosen(array: Array) -> Array:
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        return jnp.where(is_chosen[:, None, None], array, jnp.nan) if is_float else array

    groups = group_by_expert(choices, [matrices], backend)
    holds_token = jnp.zeros(groups.num_rows, bool).at[groups.rows].set(True, mode="drop")
    rows = jnp.where(holds_token[:, None], groups.gather(x), jnp.nan)
    spoiled = jax.tree.map(spoil_unchosen, matrices)
    gate = swiglu if is_gated else None
    y = grouped_matmul(rows, spoiled, groups.tiles, backend, bias=bias, gate=gate)
    return y.at[groups.rows].get(mode="clip")


def _exact_matmul(x: Array, matrices: Matrices) -> Array:
    return matmul(x.astype(jnp.float32), matrices, "xla")


def _exact_grouped_matmul(
    x: Array, choices: Array, matrices: Matrices, bias: Array | None, *, is_gated: bool
) -> Array:
    """Every expert multiplies every token, so a fault in sorting the tokens shows too."""

    def add_expert(index: Array, results: Array) -> Array:
        y = _exact_matmul(x, jax.tree.map(lambda array: array[index][None], matrices))
        if bias is not None:
            y += bias[index]
        return jnp.where((choices == index)[:, :, None], y[:, None], results)

    num_experts, _, outputs = matrices.shape
    results = lax.fori_loop(0, num_experts, add_expert, jnp.zeros((*choices.shape, outputs)))
    return swiglu(*jnp.split(results, 2, axis=2)) if is_gated else results


def _compare(
    toy: bool, run: Callable[[], Array], expected: Array, is_real: np.ndarray, max_error: float
) -> dict[str, Any]:
    """Return the real rows' worst relative error, and whether repeats gave them the same bits."""
    output = np.asarray(run())[is_real]
    repeats = (np.asarray(run())[is_real] for _ in range(1 if toy else 9))
    is_repeatable = all(repeat.tobytes() == output.tobytes() for repeat in repeats)
    exact = np.asarray(expected)[is_real]
    error = float((np.linalg.norm(output - exact, axis=1) / np.linalg.norm(exact, axis=1)).max())
    return {"error": error, "repeats": is_repeatable, "ok": is_repeatable and error < max_error}


def _same_bits(
    sizes: list[int], operation: Callable[..., Array], by_row: list[Any], *weights: Matrices
) -> dict[str, Any]:
    """A smaller batch has the last rows of the largest, so they change their places too."""
    run = jax.jit(operation)
    on_host = [np.asarray(array) for array in by_row]
    *smaller, largest = (
        np.asarray(run(*(array[-size:] for array in on_host), *weights)) for size in sizes
    )
    differing = [len(y) for y in smaller if y.tobytes() != largest[-len(y) :].tobytes()]
    is_finite = bool(np.isfinite(largest).all())
    return {"differs_at_rows": differing, "finite": is_finite, "ok": is_finite and not differing}
