"""Llama-3.1-8B's attention, beside the card's copy bandwidth and cuDNN."""

from collections.abc import Callable
from functools import partial

import jax

from gpu_parts import Rows
from gpu_parts.batches import Heads, kernel_backend, random_batch
from gpu_parts.profiles import busiest_kernels
from jaxinfer.bench.machine import measure_ceilings
from jaxinfer.bench.timing import time_in_turns
from pallas_kernels import decode_attention, prefill_attention


def measure(toy: bool) -> Rows:
    bandwidth, rate = measure_ceilings()
    device = jax.devices()[0].device_kind
    yield {"name": device, "jax": jax.__version__, "TB/s": bandwidth / 1e12, "TFLOP/s": rate / 1e12}
    heads = Heads(2, 1, 64) if toy else Heads()
    settings = {"options": heads.options, "backend": kernel_backend(toy)}

    for sequences, length in [(1, 128)] if toy else [(1, 32768), (16, 32768), (256, 1024)]:
        queries, *cache, _ = random_batch(heads, [length] * sequences, [1] * sequences)
        run = partial(jax.jit(partial(decode_attention, **settings)), queries[:, None], *cache)
        seconds = time_in_turns({"ours": run})["ours"]
        yield {
            "name": f"decode, {sequences} x {length}",
            "ms": 1e3 * seconds,
            "of_copy_bandwidth": cache[0].nbytes / seconds / bandwidth,
            "profile": busiest_kernels(run),
        }

    for length in [64] if toy else [2048, 16384]:
        batch = random_batch(heads, [length], [length])
        run = partial(jax.jit(partial(prefill_attention, **settings)), *batch)
        times = time_in_turns({"ours": run, "cudnn": library_attention(heads, length, toy)})
        operations = 2 * length**2 * heads.group * heads.kv_heads * heads.size
        yield {
            "name": f"causal prefill, {length}",
            "ms": 1e3 * times["ours"],
            "TFLOP/s": operations / times["ours"] / 1e12,
            "times_cudnn": times["cudnn"] / times["ours"],
            "profile": busiest_kernels(run),
        }


def library_attention(heads: Heads, length: int, toy: bool) -> Callable[[], jax.Array]:
    """Causal attention over contiguous keys."""
    counts = heads.group * heads.kv_heads, heads.kv_heads, heads.kv_heads
    arrays = [
        jax.random.normal(jax.random.key(seed), (1, length, count, heads.size)).astype(heads.dtype)
        for seed, count in enumerate(counts)
    ]
    attend = partial(
        jax.nn.dot_product_attention, is_causal=True, implementation="xla" if toy else "cudnn"
    )
    return partial(jax.jit(attend), *arrays)
