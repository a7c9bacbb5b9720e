"""Llama-3.1-8B's kernels with other tile sizes. Times are relative to the sizes in use."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import jax

from gpu_parts import Rows
from gpu_parts.batches import Heads, kernel_backend, random_batch
from gpu_parts.products import random_case
from jaxinfer.bench.timing import time_in_turns
from pallas_kernels import decode_attention, packed_product, prefill_attention
from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.paged_attention import mosaic

Variants = dict[str, dict[str, Any]]  # changes to a schedule, or an argument `splits`


def measure(toy: bool) -> Rows:
    heads, backend = Heads(2, 1, 64) if toy else Heads(), kernel_backend(toy)
    settings = {"options": heads.options, "backend": backend}
    schedules: Variants = {"128 keys": {"block_keys": 128}}
    prefill, decode = schedules, schedules | {f"{n} splits": {"splits": n} for n in (16, 64)}
    if current_gpu().has_wgmma:
        prefill = {"3 stages": {"stages": 3}, "64 keys": {"block_keys": 64, "stages": 4}}
        decode |= {"3 stages": {"stages": 3}}
    product: Variants = {f"{n} splits": {"splits": n} for n in (1, 4, 16)}

    length = 128 if toy else 32768
    queries, *cache, _ = random_batch(heads, [length], [1])
    attend = partial(decode_attention, **settings)
    yield from _compare(f"decode, {length}", "DECODE", decode, attend, queries[:, None], *cache)
    batch = random_batch(heads, [length // 2], [length // 2])
    attend = partial(prefill_attention, **settings)
    yield from _compare(f"prefill, {length // 2}", "PREFILL", prefill, attend, *batch)
    case = random_case("int4", 8, *((256, 64) if toy else (14336, 4096)), 128, "bfloat16")
    yield from _compare("W4A16", "DECODE", product, partial(packed_product, backend=backend), *case)


def _compare(
    name: str, schedule: str, variants: Variants, operation: Callable[..., Any], *arrays: Any
) -> Rows:
    schedule = schedule if current_gpu().has_wgmma else "MMA_SCHEDULE"

    def compiled(changes: dict[str, Any]) -> Callable[[], Any]:
        arguments, changes = (changes, {}) if "splits" in changes else ({}, changes)
        with mock.patch.object(mosaic, schedule, getattr(mosaic, schedule)._replace(**changes)):
            function = jax.jit(lambda *arrays: operation(*arrays, **arguments))
            return partial(function.lower(*arrays).compile(), *arrays)

    times = time_in_turns({key: compiled(own) for key, own in ({"in use": {}} | variants).items()})
    in_use = times.pop("in use")
    yield {"name": name, "ms": 1e3 * in_use} | {key: own / in_use for key, own in times.items()}
