"""Times the engine's steps, on real models' shapes with random weights."""

import time
from functools import partial
from typing import Any

from jaxinfer.bench.machine import measure_ceilings
from jaxinfer.bench.timing import time_in_turns
from scripts.gpu.check import Rows
from scripts.gpu.check.dummy_engine import PROFILED_STEPS, DummyEngine, exactly
from scripts.gpu.check.engine_paths import largest_step
from scripts.gpu.check.profiles import profile

# These two are for Llama-3.1-8B in bf16.
EMBEDDING_BYTES = 128256 * 4096 * 2
KV_BYTES_PER_TOKEN = 32 * 8 * 2 * 128 * 2
TOY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def dense(toy: bool) -> Rows:
    """Times Llama-3.1-8B at the default settings, against the card's limits."""
    bandwidth, flops_per_second = measure_ceilings()  # It comes before the pool takes the memory.
    engine = DummyEngine(toy)
    yield engine.start_up_row
    # A step reads every weight but the embedding. Prefill uses the head for one token only.
    embedding_bytes = 0 if toy else EMBEDDING_BYTES
    step_bytes = engine.llm.stats().weight_bytes_per_device - embedding_bytes

    for length in [16] if toy else [8192, 4100]:
        matmul_seconds = (step_bytes - embedding_bytes) * length / flops_per_second
        yield engine.time_prefill(length) | {"matmuls_at_matrix_rate_ms": 1e3 * matmul_seconds}

    # Two tokens of each prompt lie past its cached pages, so a round's prefill is one small step.
    length = 18 if toy else 1026
    steps = 4 if toy else 64
    goals = (
        {1: "one sequence", 2: "full batch"}
        if toy
        else {1: "one sequence", 32: None, 256: "full batch"}
    )
    for num_sequences, goal in goals.items():
        prompts = engine.random_prompts([length] * num_sequences)
        row = engine.time_decode(prompts, steps)
        kv_bytes = 0 if toy else num_sequences * (length + steps // 2) * KV_BYTES_PER_TOKEN
        least_ms = 1e3 * (step_bytes + kv_bytes) / bandwidth
        yield row | {"of_bandwidth_limit": least_ms / row["ms"], "goal": goal}
    yield engine.time_decode(prompts, steps, temperature=1, top_p=0.9) | {"goal": "full batch"}


def mixed_batch(toy: bool) -> Rows:
    """One long sequence decodes while short prompts pass through, one in each step."""
    context = 64 if toy else 65536
    prompt_length = 31 if toy else 200
    num_prompts = 8 if toy else 64
    engine = DummyEngine(toy, max_num_batched_tokens=1 + prompt_length)
    yield engine.start_up_row
    (long_prompt,) = engine.random_prompts([context])

    def run() -> list[tuple[float, int]]:
        """Returns when each short prompt ended, and how many tokens the long one had then."""
        prompts = [long_prompt, *engine.random_prompts([prompt_length] * num_prompts)]
        params = [exactly(num_prompts + 4), *[exactly(1)] * num_prompts]
        num_decoded = 0
        marks = []
        for delta in engine.llm.stream(prompts, params):
            if delta.request_id == "0":
                num_decoded += len(delta.outputs[0].token_ids)
            else:
                marks.append((time.perf_counter(), num_decoded))
        return marks

    # The first run fills the prefix cache, and the second compiles what a hit changes.
    run()
    run()
    # The first prompt shares its step with the end of the long one, and the last may be cut short.
    marks = run()[1:-1]
    started, decoded_before = marks[0]
    ended, decoded_after = marks[-1]
    num_steps = decoded_after - decoded_before
    prompts_per_step = (len(marks) - 1) / num_steps
    yield {
        "name": f"one decode of {context} beside a prompt of {prompt_length}",
        "goal": "mixed",
        "ms": 1e3 * (ended - started) / num_steps,
        "prompts_per_step": prompts_per_step,
        "ok": 0.8 <= prompts_per_step <= 1.25,
        "profile": profile(run),
    }


def experts(toy: bool) -> Rows:
    """Times Qwen3-30B-A3B, whose 61 GB of weights leave an H100 room for short contexts only."""
    engine = DummyEngine(
        toy, "qwen3-30b-a3b", TOY_EXPERTS, max_model_len=4096, max_num_batched_tokens=2048
    )
    yield engine.start_up_row
    for num_sequences in [2] if toy else [1, 32, 256]:
        prompts = engine.random_prompts([18 if toy else 130] * num_sequences)
        # Greedy sequences could settle on one token, and would then all share its experts.
        yield engine.time_decode(prompts, 4 if toy else 16, temperature=1) | {"goal": "decode"}
    yield engine.time_prefill(16 if toy else 2048)


def deterministic(toy: bool) -> Rows:
    """Times Llama-3.1-8B with and without `deterministic=True`. The two engines take turns."""
    pool: dict[str, Any] = {
        "max_model_len": 32768,
        "kv_cache_memory_bytes": (1 << 24) if toy else (8 << 30),
    }
    engine = DummyEngine(toy, deterministic=True, **pool)
    yield engine.start_up_row | {"largest_step": largest_step(engine.llm)}
    default = DummyEngine(toy, **pool)
    yield default.start_up_row | {"name": "start-up of the default engine"}

    def generate(which: DummyEngine, prompts: list[list[int]], num_tokens: int) -> float:
        return which.seconds(prompts, [exactly(num_tokens)] * len(prompts))

    def compare(seconds: float, default_seconds: float) -> dict[str, float]:
        return {
            "ms": 1e3 * seconds,
            "default_ms": 1e3 * default_seconds,
            "extra_time": seconds / default_seconds - 1,
        }

    steps = 4 if toy else 64
    for num_sequences in [2] if toy else [1, 32]:
        prompts = engine.random_prompts([18 if toy else 1026] * num_sequences)
        # As in `time_decode`, the difference between two lengths of output leaves out the prefill.
        times = time_in_turns(
            {
                "short": partial(generate, engine, prompts, 2),
                "default short": partial(generate, default, prompts, 2),
                "long": partial(generate, engine, prompts, 2 + steps),
                "default long": partial(generate, default, prompts, 2 + steps),
            }
        )
        step = (times["long"] - times["short"]) / steps
        default_step = (times["default long"] - times["default short"]) / steps
        yield {
            "name": f"decode, {num_sequences} x {len(prompts[0])}",
            "goal": "decode",
            **compare(step, default_step),
            "profile": profile(partial(generate, engine, prompts, 1 + min(steps, PROFILED_STEPS))),
        }

    length = 16 if toy else 8192

    def prefill(which: DummyEngine) -> float:
        return generate(which, which.random_prompts([length]), 1)

    times = time_in_turns({"ours": partial(prefill, engine), "default": partial(prefill, default)})
    yield {
        "name": f"prefill, {length}",
        "goal": "prefill",
        **compare(times["ours"], times["default"]),
        "profile": profile(partial(prefill, engine)),
    }
