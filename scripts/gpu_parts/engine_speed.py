"""Llama-3.1-8B with random weights, through `LLM.generate` at the default settings."""

import statistics
import time
from functools import partial

import numpy as np

from gpu_parts import Rows
from gpu_parts.profiles import busiest_kernels
from jaxinfer import LLM, SamplingParams
from jaxinfer.bench.machine import measure_ceilings
from jaxinfer.runner.devices import configure_jax

VOCAB, WIDTH = 128256, 4096
TOY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 1000}
ROUNDS = 3


def measure(toy: bool) -> Rows:
    configure_jax(0.9)  # the ceilings start JAX, and need memory that the pool will take
    bandwidth, rate = measure_ceilings()
    started = time.perf_counter()
    llm = LLM(
        "llama-3.1-8b",
        load_format="dummy",
        enable_prefix_caching=False,
        **({"hf_overrides": TOY, "max_model_len": 64} if toy else {}),
    )
    stats = llm.stats()
    yield {
        "name": "start-up",
        "seconds": time.perf_counter() - started,
        "backend": stats.attention_backend,
        "pool_tokens": stats.pages_total * llm.config.block_size,
    }
    # A step reads every weight but the embedding; prefill uses the head for one token only.
    table_bytes = 0 if toy else 2 * VOCAB * WIDTH
    step_bytes = stats.weight_bytes_per_device - table_bytes

    def seconds(sequences: int, length: int, new: int, **sampling: float) -> float:
        prompts = np.random.default_rng(0).integers(1000, size=(sequences, length)).tolist()
        params = SamplingParams(**{"temperature": 0} | sampling, max_tokens=new, ignore_eos=True)
        start = time.perf_counter()
        results = llm.generate(prompts, params, use_tqdm=False)
        assert all(len(result.outputs[0].token_ids) == new for result in results)
        return time.perf_counter() - start

    length, short, long = (16, 1, 3) if toy else (8192, 8, 72)
    first = seconds(1, length, 1)
    prefill = statistics.median(seconds(1, length, 1) for _ in range(ROUNDS))
    yield {
        "name": f"prefill, {length}",
        "first_call_s": first,
        "ms": 1e3 * prefill,
        "tokens/s": length / prefill,
        "products_at_matrix_rate_ms": 1e3 * (step_bytes - table_bytes) * length / rate,
        "profile": busiest_kernels(partial(seconds, 1, length, 1)),
    }
    for sequences in [1] if toy else [1, 32, 256]:
        # Every batch's prompts fill one prefill step, so that only that one is compiled.
        run = partial(seconds, sequences, length // sequences)
        first = run(short)
        step = statistics.median((run(long) - run(short)) / (long - short) for _ in range(ROUNDS))
        cached_bytes = 0 if toy else (length + sequences * (long + short) // 2) * 32 * 8 * 512
        yield {
            "name": f"decode, {sequences} x {length // sequences}",
            "first_call_s": first,
            "ms": 1e3 * step,
            "tokens/s": sequences / step,
            "of_bandwidth_limit": (step_bytes + cached_bytes) / bandwidth / step,
            "profile": busiest_kernels(partial(run, 33 if not toy else 2), count=60),
        }
