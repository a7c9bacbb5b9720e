"""Compares the speed and memory of quantized weights with bf16's. The engines take turns.

python -m scripts.benchmarks.quantized
"""

import argparse
import statistics

from jaxinfer import LLM
from scripts.benchmarks.deterministic import CASES, time_case

QUANTIZATIONS = ("int8", "int4")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    settings = {"dtype": "bfloat16", "enable_prefix_caching": False, "max_model_len": 1024}
    engines = [LLM(options.model, quantization=name, **settings) for name in (None, *QUANTIZATIONS)]
    print("weights, MiB:", *(llm.stats().weight_bytes_per_device >> 20 for llm in engines))
    for name in ("decode, 1 sequence", "decode, 8 sequences", "prefill, 512 tokens"):
        _compiling, *rounds = (
            [time_case(llm, *CASES[name]) for llm in engines] for _ in range(options.rounds + 1)
        )
        print(f"{name}: bf16 {statistics.median(times[0] for times in rounds):.2f} s", end="")
        for index, quantization in enumerate(QUANTIZATIONS, start=1):
            speedups = [times[0] / times[index] for times in rounds]
            spread = f"{min(speedups):.2f} to {max(speedups):.2f}"
            print(
                f", {quantization} {statistics.median(speedups):.2f} times as fast ({spread})",
                end="",
            )
        print(flush=True)


if __name__ == "__main__":
    main()
