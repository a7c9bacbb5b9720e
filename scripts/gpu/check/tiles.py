"""Tunes this card's row of `pallas_kernels/gpu/tuning.py` on real models' shapes.

The experts are Qwen3-30B-A3B's, and the rest is Llama-3.1-8B's.
Each field's variants are timed in turn, and a clear gain is kept for the fields that follow.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.utils.errors import first_line
from pallas_kernels import (
    BLOCK,
    Backend,
    Coding,
    Span,
    decode_attention,
    make_index,
    prefill_attention,
    sparse_prefill_attention,
)
from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.tuning import Tuning, current_tuning, tuned
from scripts.gpu.check import Rows
from scripts.gpu.check.batches import Heads, kernel_backend, random_batch
from scripts.gpu.check.expert_layer import TOY_EXPERTS, Experts, whole_layer
from scripts.gpu.check.matmul_speed import DOWN, TOY_SHAPE, kernel_matmul
from scripts.gpu.check.matrices import Layer, random_activations, random_choices, random_matrices
from scripts.gpu.check.timing import Repeated, repeated, seconds_per_call

# A variant must take less than this share of the current time, or its gain may be noise.
CLEAR_GAIN = 0.98

Changes = dict[str, Any]


class Workload(NamedTuple):
    """An operation to time, with its arguments."""

    operation: Callable[..., jax.Array]
    arguments: tuple[Any, ...]


class Search(NamedTuple):
    """Variants of the tuning, and the workloads that they are timed on."""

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
                row[label] = first_line(error)  # It may need too much shared memory.
                continue
            row[label] = statistics.geometric_mean(map(_relative_time, varied, in_use))
            if row[label] < CLEAR_GAIN:
                best = candidate
                in_use = varied
        yield row
        # The row is shown after every search, so that a run that is cut short still has one.
        yield {"name": f"best row after {name}", "paste": f"{current_gpu().generation}: {best},"}


def _searches(tuning: Tuning, toy: bool) -> Iterator[Search]:
    """Yield the searches one at a time, since each holds gigabytes of input."""
    heads = Heads(2, 1, 64) if toy else Heads()
    kernels = kernel_backend(toy)

    def decode(backend: Backend, lengths: list[int]) -> Workload:
        lengths = [128] if toy else lengths
        queries, *cache, _ = random_batch(heads, lengths, [1] * len(lengths))
        attend = partial(decode_attention, options=heads.options, backend=backend)
        return Workload(attend, (queries[:, None], *cache))

    def prefill(backend: Backend, lengths: list[int], sizes: list[int]) -> Workload:
        batch = random_batch(heads, *(([64], [64]) if toy else (lengths, sizes)))
        attend = partial(prefill_attention, options=heads.options, backend=backend)
        return Workload(attend, tuple(batch))

    def sparse(backend: Backend) -> Workload:
        length = 128 if toy else 32768
        size = 64 if toy else 8192
        queries, pages, table, *_ = random_batch(heads, [length], [size])
        rng = np.random.default_rng(0)
        blocks = rng.random((queries.shape[1], size // BLOCK, length // BLOCK)) < 0.2
        columns = np.stack([rng.permutation(length)[: size // 8] for _ in blocks]).astype(np.int32)
        uses_column = np.ones((*blocks.shape[:2], columns.shape[1]), bool)
        span = Span(*jax.numpy.array([length - size, length]))
        index = jax.jit(partial(make_index, window=None))(blocks, columns, uses_column, span)
        attend = partial(sparse_prefill_attention, options=heads.options, backend=backend)
        return Workload(attend, (queries, pages, table[0], span, index))

    def linear(coding: Coding | None, num_tokens: int) -> Workload:
        layer = Layer(coding, *(TOY_SHAPE if toy else DOWN))
        x = random_activations(layer, 8 if toy else num_tokens)
        return Workload(partial(kernel_matmul, backend=kernels), (x, random_matrices(layer)))

    def experts(num_tokens: int) -> Workload:
        shape = TOY_EXPERTS if toy else Experts()
        x = random_activations(shape.gate_up, 3 if toy else num_tokens)
        choices = random_choices(len(x), shape.count, shape.top_k)
        arguments = x, choices, *shape.random_weights()
        return Workload(partial(whole_layer, backend=kernels), arguments)

    def search(name: str, workloads: list[Callable[[], Workload]], **values: list[Any]) -> Search:
        variants = [{field: value} for field, options in values.items() for value in options]
        return Search(name, [make() for make in workloads[: 1 if toy else None]], variants)

    def schedules(field: str, *on_hopper: Changes) -> list[Any]:
        changes = on_hopper if current_gpu().has_wgmma else [{"block_keys": 128}]
        return [getattr(tuning, field)._replace(**change) for change in changes]

    contexts = [[2048], [32768] + [1024] * 15]
    yield search(
        "decode",
        [partial(decode, kernels, lengths) for lengths in contexts],
        decode=schedules("decode", {"stages": 3}, {"block_keys": 128}),
        decode_blocks=[4],
        min_split_keys=[128, 512],
        setup_keys=[512],
    )
    prompts = [([8192], [8192]), ([65536, 200], [1, 200])]
    yield search(
        "prefill",
        [partial(prefill, kernels, *prompt) for prompt in prompts],
        prefill=schedules("prefill", {"stages": 3}, {"block_keys": 64, "stages": 4}),
        prefill_blocks=[2 * tuning.prefill_blocks],
    )
    yield search("split-K", [partial(linear, "int4", 8)], matmul_min_split_steps=[2, 8])
    yield search(
        "matmul pipeline",
        [partial(linear, "int4", 8), partial(linear, None, 8), partial(experts, 32)],
        matmul_stages=[3, 6],
        # On an H100, these leave room for three thread blocks and for one.
        matmul_shared_kib=[72, 160],
    )
    yield search(
        "dense and expert prefill",
        [partial(linear, None, 4096), partial(experts, 4096)],
        matmul_tile_rows=[96, 160],
    )
    yield search(
        "quantized prefill",
        [partial(linear, "int4", 256), partial(linear, "float8", 4096)],
        matmul_packed_tile_rows=[64, 80],
    )
    if current_gpu().has_wgmma:
        variants = schedules("sparse", {"stages": 3}, {"producer": False, "teams": 1})
        yield search("sparse", [partial(sparse, kernels)], sparse=variants)
    yield search(
        "XLA decode",
        [partial(decode, "xla", lengths) for lengths in contexts[1:]],
        xla_decode_keys=[128, 1024],
        xla_decode_items=[32],
    )
    yield search(
        "XLA prefill",
        [partial(prefill, "xla", *prompts[0])],
        xla_prefill_queries=[1024],
        xla_prefill_keys=[1024],
    )
    yield search(
        "XLA sparse", [partial(sparse, "xla")], xla_sparse_tiles=[128], xla_sparse_blocks=[4]
    )


def _compile(workload: Workload, tuning: Tuning) -> Repeated:
    with tuned(tuning):
        return repeated(workload.operation, *workload.arguments)


def _relative_time(varied: Repeated, in_use: Repeated) -> float:
    seconds = seconds_per_call({"varied": varied, "in use": in_use})
    return seconds["varied"] / seconds["in use"]
