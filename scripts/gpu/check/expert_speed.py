"""Times Qwen3-30B-A3B's grouped matmuls against the copy bandwidth, cuBLAS and JAX's kernel."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxinfer.bench.machine import measure_ceilings
from jaxinfer.utils.errors import first_line
from pallas_kernels import Matrices, grouped_matmul
from pallas_kernels.gpu.architecture import current_gpu
from scripts.gpu.check import Rows
from scripts.gpu.check.batches import kernel_backend
from scripts.gpu.check.expert_layer import (
    TOY_EXPERTS,
    Experts,
    both_matmuls,
    sorted_rows,
    swiglu,
    whole_layer,
)
from scripts.gpu.check.matmul_speed import CUBLAS_ONLY, library_matmul
from scripts.gpu.check.matrices import (
    Layer,
    bytes_of,
    random_activations,
    random_choices,
    random_matrices,
)
from scripts.gpu.check.profiles import profile
from scripts.gpu.check.timing import (
    Repeated,
    calls_per_program,
    in_one_program,
    repeated,
    seconds_per_call,
)

DECODE_TOKENS = [1, 32, 256]
PREFILL_TOKENS = 8192
TOY_TOKENS = 3
# JAX's kernel has no default tiles, so the faster of these counts.
RAGGED_DOT_ROWS = [128, 192]
RAGGED_DOT_TILES = {"block_n": 128, "block_k": 64, "max_concurrent_steps": 4, "grid_block_n": 4}


class Prefill(NamedTuple):
    """One of a prefill step's two grouped matmuls, and what its baselines need."""

    name: str
    layer: Layer
    ours: Repeated
    matrices: Matrices
    rows: Array  # It has a row for each choice of each token, and no padding.
    group_sizes: np.ndarray


def measure(toy: bool) -> Rows:
    yield from _decode(toy)
    for name, layer, ours, _, rows, _ in _prefills(toy):
        cublas = repeated(library_matmul, rows, random_matrices(layer), options=CUBLAS_ONLY)
        times = seconds_per_call({"ours": ours, "cublas": cublas})
        yield {
            "name": name,
            "goal": "prefill",
            "ms": 1e3 * times["ours"],
            "TFLOP/s": 2 * rows.size * layer.outputs / times["ours"] / 1e12,
            "times_cublas": times["cublas"] / times["ours"],
        }


def against_ragged_dot(toy: bool) -> Rows:
    """This is a part of its own, because a kernel that crashes takes its process with it."""
    if not current_gpu().has_wgmma:
        yield {"name": "ragged_dot_mgpu", "goal": "prefill", "no_baseline": "it needs Hopper"}
        return
    for name, _, ours, matrices, rows, group_sizes in _prefills(toy):
        row: dict[str, Any] = {"name": name, "goal": "prefill"}
        speedups = []
        for block_rows in RAGGED_DOT_ROWS:
            try:
                theirs = repeated(_ragged_dot(toy, block_rows), rows, matrices, group_sizes)
                jax.block_until_ready(theirs())
            except Exception as error:  # It is experimental code, and not ours to pass or fail.
                row[f"error with {block_rows} rows"] = first_line(error)
                continue
            times = seconds_per_call({"ours": ours, "theirs": theirs})
            row[f"their ms with {block_rows} rows"] = 1e3 * times["theirs"]
            speedups.append(times["theirs"] / times["ours"])
        yield row | (
            {"times_ragged_dot": min(speedups)} if speedups else {"no_baseline": "it failed"}
        )


def _decode(toy: bool) -> Rows:
    bandwidth, _ = measure_ceilings()
    backend = kernel_backend(toy)
    experts = TOY_EXPERTS if toy else Experts()
    weights = experts.random_weights()
    sort = jax.jit(partial(sorted_rows, backend=backend))
    for num_tokens in [TOY_TOKENS] if toy else DECODE_TOKENS:
        x = random_activations(experts.gate_up, num_tokens)
        # Each call chooses other experts, since most of one token's would stay in the L2 cache.
        routings = [
            random_choices(num_tokens, experts.count, experts.top_k, seed)
            for seed in range(calls_per_program())
        ]
        matmuls = in_one_program(
            partial(both_matmuls, backend=backend),
            [(*sort(x, choices, *weights), *weights) for choices in routings],
        )
        layer = in_one_program(
            partial(whole_layer, backend=backend), [(x, choices, *weights) for choices in routings]
        )
        times = seconds_per_call({"matmuls": matmuls, "layer": layer})
        num_chosen = statistics.fmean(len(np.unique(choices)) for choices in routings)
        least_seconds = bytes_of(*weights) * num_chosen / experts.count / bandwidth
        yield {
            "name": f"decode, {num_tokens} tokens",
            "goal": "decode",
            "chosen_experts": num_chosen,
            "ms": 1e3 * times["matmuls"],
            "of_copy_bandwidth": least_seconds / times["matmuls"],
            "layer_ms": 1e3 * times["layer"],
            "layer_of_copy_bandwidth": least_seconds / times["layer"],
            "profile": profile(layer),
        }


def _prefills(toy: bool) -> Iterator[Prefill]:
    """Our `gate_up` applies the gate, which the baselines are spared."""
    backend = kernel_backend(toy)
    experts = TOY_EXPERTS if toy else Experts()
    num_tokens = TOY_TOKENS if toy else PREFILL_TOKENS
    choices = random_choices(num_tokens, experts.count, experts.top_k)
    group_sizes = np.bincount(choices.ravel(), minlength=experts.count).astype(np.int32)
    sort = jax.jit(partial(sorted_rows, backend=backend))
    for name, layer, gate in [("gate_up", experts.gate_up, swiglu), ("down", experts.down, None)]:
        matrices = random_matrices(layer, experts.count)
        padded_rows, tiles = sort(random_activations(layer, num_tokens), choices, matrices)
        multiply = partial(grouped_matmul, backend=backend, gate=gate, result_dtype=layer.dtype)
        ours = repeated(multiply, padded_rows, matrices, tiles)
        rows = random_activations(layer, choices.size)
        label = f"prefill, {num_tokens} tokens, {name}"
        yield Prefill(label, layer, ours, matrices, rows, group_sizes)


def _ragged_dot(toy: bool, block_rows: int) -> Callable[[Array, Array, Array], Array]:
    if toy:
        return lax.ragged_dot
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    multiply: Any = partial(ragged_dot, block_m=block_rows, **RAGGED_DOT_TILES)
    return lambda rows, matrices, sizes: multiply(rows, matrices, group_sizes=sizes)
