"""What `deterministic=True` costs, in prefill and in decode. Rounds alternate between engines."""

import argparse
import statistics
import time

import numpy as np

from jaxinfer import LLM, SamplingParams

DECODED = 24
# Sequences, prompt tokens, and whether to time the decode steps after the prefill.
CASES = {
    "decode, 1 sequence": (1, 64, True),
    "decode, 8 sequences": (8, 64, True),
    "decode, 32 sequences": (32, 16, True),
    "prefill, 512 tokens": (1, 512, False),
    "prefill, 4096 tokens": (1, 4096, False),
}


def seconds(llm: LLM, sequences: int, length: int, decode: bool) -> float:
    prompts = np.random.default_rng(0).integers(100, 10000, (sequences, length)).tolist()
    params = SamplingParams(temperature=0, max_tokens=1 + DECODED * decode, ignore_eos=True)
    start = time.perf_counter()
    for count, _ in enumerate(llm.stream(prompts, params), start=1):
        if decode and count == sequences:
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
            [seconds(llm, *case) for llm in engines] for _ in range(options.rounds + 1)
        )
        costs = [fixed / plain - 1 for plain, fixed in rounds]
        print(
            f"{name}: {statistics.median(plain for plain, _ in rounds):.2f} s, deterministic "
            f"{statistics.median(costs):+.0%} ({min(costs):+.0%} to {max(costs):+.0%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
