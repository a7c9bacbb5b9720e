"""Measures what `deterministic=True` costs in prefill and in decode. The engines take turns.

python -m scripts.benchmarks.deterministic
"""

import argparse
import statistics
import time

import numpy as np

from jaxinfer import LLM, SamplingParams

NUM_DECODE_STEPS = 24
# Each case has its number of sequences, their prompt length, and whether to time decode.
CASES = {
    "decode, 1 sequence": (1, 64, True),
    "decode, 8 sequences": (8, 64, True),
    "decode, 32 sequences": (32, 16, True),
    "prefill, 512 tokens": (1, 512, False),
    "prefill, 4096 tokens": (1, 4096, False),
}


def time_case(llm: LLM, num_sequences: int, length: int, decode: bool) -> float:
    """Returns the seconds of the prefill, or with `decode` those of the steps after it."""
    prompts = np.random.default_rng(0).integers(100, 10000, (num_sequences, length)).tolist()
    max_tokens = 1 + NUM_DECODE_STEPS if decode else 1
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    start = time.perf_counter()
    for num_deltas, _ in enumerate(llm.stream(prompts, params), start=1):
        if decode and num_deltas == num_sequences:
            start = time.perf_counter()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    engines = []
    for deterministic in (False, True):
        start = time.perf_counter()
        settings = {"dtype": options.dtype, "enable_prefix_caching": False}
        engines.append(LLM(options.model, deterministic=deterministic, **settings))
        print(f"start-up, deterministic={deterministic}: {time.perf_counter() - start:.1f} s")
    for name, case in CASES.items():
        _compiling, *rounds = (
            [time_case(llm, *case) for llm in engines] for _ in range(options.rounds + 1)
        )
        costs = [invariant / plain - 1 for plain, invariant in rounds]
        print(
            f"{name}: {statistics.median(plain for plain, _ in rounds):.2f} s, deterministic "
            f"{statistics.median(costs):+.0%} ({min(costs):+.0%} to {max(costs):+.0%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
