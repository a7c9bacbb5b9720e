"""Measures offline throughput: 1,000 chat-length requests at once, on Llama-3.1-8B's shape."""

import time

import numpy as np

from scripts.gpu.check import Rows
from scripts.gpu.check.dummy_engine import DummyEngine, exactly

NUM_REQUESTS = 1000
# Lengths are lognormal, and cut off. Prompts and outputs then average about 230 tokens.
MEDIAN_PROMPT = 160
MEDIAN_OUTPUT = 150
LOG_SPREAD = 1.0
SHORTEST = 4
LONGEST = 1024
TOY_LENGTHS = ([9, 40, 4], [5, 2, 7])


def chat_lengths(num_requests: int) -> tuple[list[int], list[int]]:
    """Returns the prompts' lengths and the outputs', which are the same in every run."""
    rng = np.random.default_rng(0)

    def draw(median: int) -> list[int]:
        lengths = rng.lognormal(np.log(median), LOG_SPREAD, num_requests)
        return lengths.clip(SHORTEST, LONGEST).astype(int).tolist()

    return draw(MEDIAN_PROMPT), draw(MEDIAN_OUTPUT)


def measure(toy: bool) -> Rows:
    engine = DummyEngine(toy)
    yield engine.start_up_row
    started = time.perf_counter()
    engine.llm.warmup()
    yield {
        "name": "warm-up",
        "seconds": time.perf_counter() - started,
        "programs": engine.llm.stats().compilations,
    }

    prompt_lengths, output_lengths = TOY_LENGTHS if toy else chat_lengths(NUM_REQUESTS)
    prompts = engine.random_prompts(prompt_lengths)
    params = [exactly(length, temperature=1, seed=n) for n, length in enumerate(output_lengths)]
    # The first round also pays for whatever a program's first launches set up.
    for name, goal in [("first round", None), ("second round", "offline")]:
        engine.llm.reset_prefix_cache()
        before = engine.llm.stats()
        seconds = engine.seconds(prompts, params)
        after = engine.llm.stats()
        yield {
            "name": f"{len(prompts)} requests, {name}",
            "goal": goal,
            "seconds": seconds,
            "output_tokens/s": sum(output_lengths) / seconds,
            "all_tokens/s": sum(prompt_lengths + output_lengths) / seconds,
            "seconds_in_prefill": after.prefill_seconds - before.prefill_seconds,
            "preemptions": after.preemptions - before.preemptions,
            "compilations": after.compilations - before.compilations,
        }
