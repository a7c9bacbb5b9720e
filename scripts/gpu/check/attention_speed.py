"""Times Llama-3.1-8B's attention against the card's copy bandwidth and cuDNN."""

from functools import partial

import jax

from jaxinfer.bench.machine import measure_ceilings
from pallas_kernels import decode_attention, prefill_attention
from scripts.gpu.check import Rows
from scripts.gpu.check.batches import Heads, kernel_backend, random_batch
from scripts.gpu.check.profiles import profile
from scripts.gpu.check.timing import repeated, seconds_per_call

LONG_CONTEXT = 32768
LONG_PROMPT = 16384


def measure(toy: bool) -> Rows:
    bandwidth, flops_per_second = measure_ceilings()
    yield {"name": "ceilings", "TB/s": bandwidth / 1e12, "TFLOP/s": flops_per_second / 1e12}
    heads = Heads(2, 1, 64) if toy else Heads()
    settings = {"options": heads.options, "backend": kernel_backend(toy)}
    decode = partial(decode_attention, **settings)
    prefill = partial(prefill_attention, **settings)

    batches = [(1, 128)] if toy else [(1, LONG_CONTEXT), (16, LONG_CONTEXT), (256, 1024)]
    for num_sequences, length in batches:
        queries, *cache, _ = random_batch(heads, [length] * num_sequences, [1] * num_sequences)
        run = repeated(decode, queries[:, None], *cache)
        seconds = seconds_per_call({"ours": run})["ours"]
        yield {
            "name": f"decode, {num_sequences} x {length}",
            "goal": "decode" if toy or length == LONG_CONTEXT else None,
            "ms": 1e3 * seconds,
            "of_copy_bandwidth": cache[0].nbytes / seconds / bandwidth,
            "profile": profile(run),
        }

    for length in [64] if toy else [2048, LONG_PROMPT]:
        run = repeated(prefill, *random_batch(heads, [length], [length]))
        cudnn = repeated(partial(library_attention, toy=toy), *contiguous_heads(heads, length))
        times = seconds_per_call({"ours": run, "cudnn": cudnn})
        flops = 2 * length**2 * heads.group * heads.kv_heads * heads.size
        yield {
            "name": f"causal prefill, {length}",
            "goal": "prefill" if toy or length == LONG_PROMPT else None,
            "ms": 1e3 * times["ours"],
            "TFLOP/s": flops / times["ours"] / 1e12,
            "times_cudnn": times["cudnn"] / times["ours"],
            "profile": profile(run),
        }

    context, prompt_length = (128, 20) if toy else (65536, 200)
    batch = random_batch(heads, [context, prompt_length], [1, prompt_length])
    seconds = seconds_per_call({"ours": repeated(prefill, *batch)})["ours"]
    yield {
        "name": f"one decode of {context} beside a prompt of {prompt_length}",
        "ms": 1e3 * seconds,
        "of_copy_bandwidth": batch.pages.nbytes / seconds / bandwidth,
    }


def contiguous_heads(heads: Heads, length: int) -> list[jax.Array]:
    """Returns random queries, keys and values for `library_attention`."""
    counts = heads.group * heads.kv_heads, heads.kv_heads, heads.kv_heads
    return [
        jax.random.normal(jax.random.key(seed), (1, length, count, heads.size)).astype(heads.dtype)
        for seed, count in enumerate(counts)
    ]


def library_attention(*arrays: jax.Array, toy: bool) -> jax.Array:
    implementation = "xla" if toy else "cudnn"
    return jax.nn.dot_product_attention(*arrays, is_causal=True, implementation=implementation)
