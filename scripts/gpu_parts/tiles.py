"""Tunes this card's row of `pallas_kernels/gpu/tuning.py` on Llama-3.1-8B's shapes.

Each field's variants are timed in turn, and a clear gain is kept for the fields that follow.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gpu_parts import Rows
from gpu_parts.batches import Heads, kernel_backend, random_batch
from gpu_parts.products import random_case
from jaxinfer.bench.timing import time_in_turns
from jaxinfer.validation import first_line
from pallas_kernels import Backend, decode_attention, packed_product, prefill_attention
from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.tuning import Tuning, current_tuning, tuned

CALLS = 32
CLEAR_GAIN = 0.98  # of the time in use; a smaller gain may be noise

Changes = dict[str, Any]


class Workload(NamedTuple):
    operation: Callable[..., jax.Array]
    calls: list[tuple[Any, ...]]  # the arguments of each call


class Search(NamedTuple):
    name: str
    workloads: list[Workload]
    variants: list[Changes]


def measure(toy: bool) -> Rows:
    best = current_tuning()
    for name, workloads, variants in _searches(best, toy):
        in_use = [_compile(workload, best) for workload in workloads]
        row: dict[str, Any] = {"name": name}
        for changes in variants[:1] if toy else variants:
            label = ", ".join(f"{field}={value}" for field, value in changes.items())
            candidate = best._replace(**changes)
            try:
                varied = [_compile(workload, candidate) for workload in workloads]
            except (ValueError, NotImplementedError, jax.errors.JaxRuntimeError) as error:
                row[label] = first_line(error)  # as when it needs more shared memory than there is
                continue
            row[label] = statistics.geometric_mean(map(_relative_time, varied, in_use))
            if row[label] < CLEAR_GAIN:
                best = candidate
                in_use = varied
        yield row
        # After every search, so that a run that is cut short still has a row to show.
        yield {"name": f"best row after {name}", "paste": f"{current_gpu().generation}: {best},"}


def _searches(tuning: Tuning, toy: bool) -> Iterator[Search]:
    """One at a time, since each holds gigabytes of input."""
    heads = Heads(2, 1, 64) if toy else Heads()
    kernels = kernel_backend(toy)

    def copies(arguments: tuple[Any, ...], calls: int) -> list[tuple[Any, ...]]:
        """Distinct buffers, or the L2 cache would hold the input of a short kernel."""
        return [jax.tree.map(jnp.copy, arguments) for _ in range(1 if toy else calls)]

    def decode(backend: Backend, lengths: list[int]) -> Workload:
        lengths = [128] if toy else lengths
        queries, *cache, _ = random_batch(heads, lengths, [1] * len(lengths))
        attend = partial(decode_attention, options=heads.options, backend=backend)
        return Workload(attend, copies((queries[:, None], *cache), CALLS))

    def prefill(backend: Backend, lengths: list[int], sizes: list[int]) -> Workload:
        batch = random_batch(heads, *(([64], [64]) if toy else (lengths, sizes)))
        attend = partial(prefill_attention, options=heads.options, backend=backend)
        return Workload(attend, copies(tuple(batch), 4))

    def matmul(tokens: int) -> Workload:
        shape = (8, 256, 64) if toy else (tokens, 14336, 4096)
        case = random_case("int4", *shape, 128, "bfloat16")
        return Workload(partial(packed_product, backend=kernels), copies(case, CALLS))

    def search(name: str, workloads: list[Callable[[], Workload]], **values: list[Any]) -> Search:
        variants = [{field: value} for field, options in values.items() for value in options]
        return Search(name, [make() for make in workloads[: 1 if toy else None]], variants)

    def schedules(field: str, *on_hopper: Changes) -> list[Any]:
        changes = on_hopper if current_gpu().has_wgmma else [{"block_keys": 128}]
        return [getattr(tuning, field)._replace(**change) for change in changes]

    contexts = [[1024], [32768], [16384] + [1024] * 31]
    yield search(
        "decode",
        [partial(decode, kernels, lengths) for lengths in contexts],
        decode=schedules("decode", {"stages": 3}, {"block_keys": 128}),
        decode_blocks=[1, 4],
        min_split_keys=[128, 512],
        setup_keys=[32, 512],
        max_splits=[16],
    )
    prompts = [([8192], [8192]), ([65536, 200], [1, 200])]
    yield search(
        "prefill",
        [partial(prefill, kernels, *prompt) for prompt in prompts],
        prefill=schedules("prefill", {"stages": 3}, {"block_keys": 64, "stages": 4}),
        prefill_blocks=[2 * tuning.prefill_blocks],
    )
    yield search("W4A16, 8 tokens", [partial(matmul, 8)], matmul_min_split_steps=[2, 8, 16])
    yield search(
        "W4A16, many tokens",
        [partial(matmul, tokens) for tokens in (256, 512, 1024)],
        matmul_block_tokens=[tuning.matmul_block_tokens // 2],
        matmul_max_tokens=[128, 256, 1024],
    )
    yield search(
        "XLA decode",
        [partial(decode, "xla", lengths) for lengths in contexts[::2]],
        xla_decode_keys=[128, 1024],
        xla_decode_items=[32],
    )
    yield search(
        "XLA prefill",
        [partial(prefill, "xla", *prompts[0])],
        xla_prefill_queries=[256, 1024],
        xla_prefill_keys=[1024, 4096],
    )


def _compile(workload: Workload, tuning: Tuning) -> Callable[[], Any]:
    """All calls are in one program, since the host takes longer to launch than a short kernel."""
    with tuned(tuning):
        run = jax.jit(lambda calls: [workload.operation(*arguments) for arguments in calls])
        return partial(run.lower(workload.calls).compile(), workload.calls)


def _relative_time(varied: Callable[[], Any], in_use: Callable[[], Any]) -> float:
    seconds = time_in_turns({"varied": varied, "in use": in_use})
    return seconds["varied"] / seconds["in use"]
