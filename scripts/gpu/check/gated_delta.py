"""Checks and times the gated delta rule, on the shape of a Qwen3.5-9B layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxinfer.bench.machine import measure_ceilings
from jaxinfer.bench.timing import time_in_turns
from jaxinfer.runner.delta_backend import delta_fault, random_inputs
from pallas_kernels import DeltaInputs, delta_decode, delta_prefill
from scripts.gpu.check import Rows
from scripts.gpu.check.batches import kernel_backend
from scripts.gpu.check.timing import calls_per_program

HEADS = 16, 32, 128, 128  # key heads, value heads, key size and value size
TOY_HEADS = 1, 1, 8, 64
STEPS = {"decode": [1] * 256, "mixed": [1] * 200 + [0, 7, 17, 64, 1500]}
TOY_STEPS = {"mixed": [1, 0, 20]}
NUM_STATES = 512  # These are twenty times an H100's L2 cache.
MAX_ERROR = 1e-4  # Outputs and states are at most about 1.


def check(toy: bool) -> Rows:
    """Compares both forms with XLA's stepwise one. Repeats must give the same bits."""
    heads = TOY_HEADS if toy else HEADS
    backend = kernel_backend(toy)
    fault = delta_fault(*heads, backend, jax.devices()[0], deterministic=True)
    yield {"name": "drafts, forks and invariance", "fault": fault, "ok": fault is None}

    for name, lengths in (TOY_STEPS if toy else STEPS).items():
        slots = np.random.default_rng(0).permutation(len(lengths))
        inputs = _inputs(heads, sum(lengths))
        step = inputs, _pool(heads, len(lengths)), np.cumsum([0, *lengths]), slots, slots
        expected = _flat(jax.jit(partial(delta_prefill, batch_invariant=True))(*step))
        for invariant in (False, True):
            run = jax.jit(partial(delta_prefill, backend=backend, batch_invariant=invariant))
            found = _flat(run(*step))
            error = float(np.abs(found - expected).max())
            repeats = all(np.array_equal(_flat(run(*step)), found) for _ in range(1 if toy else 4))
            yield {
                "name": f"{name}, batch-invariant" if invariant else name,
                "error": error,
                "repeats": repeats,
                "ok": repeats and error < MAX_ERROR,
            }


def measure(toy: bool) -> Rows:
    heads = TOY_HEADS if toy else HEADS
    num_states = 4 if toy else NUM_STATES
    bandwidth, _ = measure_ceilings()
    backend = kernel_backend(toy)
    calls = calls_per_program()
    state_bytes = 4 * int(np.prod(heads[1:]))

    for num_rows in [2] if toy else [1, 32, 256]:
        # Each call takes other states, so that none finds its own in the L2 cache.
        slots = np.arange(calls * num_rows).reshape(calls, num_rows) % num_states
        rows = [(sources, sources[:, None]) for sources in slots]
        versions = {"kernel": partial(delta_decode, backend=backend), "xla": delta_decode}
        times = _seconds(versions, _inputs(heads, num_rows, 1), _pool(heads, num_states), rows)
        yield {
            "name": f"decode, {num_rows} sequences",
            "goal": "decode",
            "ms": 1e3 * times["kernel"],
            "times_xla": times["xla"] / times["kernel"],
            "of_copy_bandwidth": 2 * num_rows * state_bytes / times["kernel"] / bandwidth,
        }

    for num_tokens in [20] if toy else [64, 512, 8192]:
        rows = [(np.array([0, num_tokens]), slot, slot) for slot in np.arange(4)[:, None]]
        versions = {
            "chunked": partial(delta_prefill, backend=backend),
            "stepwise": partial(delta_prefill, backend=backend, batch_invariant=True),
        }
        times = _seconds(versions, _inputs(heads, num_tokens), _pool(heads, len(rows)), rows)
        yield {
            "name": f"prefill, {num_tokens} tokens",
            "goal": "prefill",
            "ms": 1e3 * times["chunked"],
            "stepwise_ms": 1e3 * times["stepwise"],
        }


def _seconds(
    versions: dict[str, Callable[..., Any]],
    inputs: DeltaInputs,
    pool: jax.Array,
    row_sets: Sequence[tuple[np.ndarray, ...]],
) -> dict[str, float]:
    """Times one call of each version. Unlike `timing.repeated`, this hands one pool along."""
    row_sets = jax.device_put(row_sets)

    def contender(operation: Callable[..., Any]) -> Callable[[], Any]:
        call_once = jax.jit(operation)

        @partial(jax.jit, donate_argnames="pool")
        def program(inputs: DeltaInputs, pool: jax.Array, row_sets: Any) -> Any:
            outputs = []
            for rows in row_sets:
                output, pool = call_once(inputs, pool, *rows)
                outputs.append(output)
            return outputs, pool

        def run() -> Any:
            nonlocal pool
            outputs, pool = program(inputs, pool, row_sets)
            return outputs

        return run

    times = time_in_turns({name: contender(operation) for name, operation in versions.items()})
    return {name: seconds / len(row_sets) for name, seconds in times.items()}


def _inputs(heads: tuple[int, int, int, int], *tokens: int) -> DeltaInputs:
    return jax.device_put(random_inputs(np.random.default_rng(0), tokens, *heads))


def _pool(heads: tuple[int, int, int, int], num_states: int) -> jax.Array:
    return jax.random.uniform(jax.random.key(0), (num_states, *heads[1:]), minval=-1)


def _flat(results: tuple[jax.Array, jax.Array]) -> np.ndarray:
    return np.append(*map(np.asarray, results))
