"""Decode speed in bf16 beside transformers, and with a small and a large KV pool.

The contenders take turns, so that a busy machine slows them alike. Each time is the difference
between a long and a short generation, which leaves prefill out.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from jaxinfer import LLM, SamplingParams

SEQUENCES, PROMPT_TOKENS, SHORT, LONG = 8, 64, 4, 68
SMALL_POOL, LARGE_POOL = 64 << 20, 4 << 30
MIN_SPEED_RATIO, MAX_POOL_RATIO = 1.3, 1.1

Generate = Callable[[int], object]


def with_jaxinfer(model: str, prompts: np.ndarray, pool_bytes: int) -> Generate:
    llm = LLM(
        model,
        dtype="bfloat16",
        max_model_len=2048,
        kv_cache_memory_bytes=pool_bytes,
        enable_prefix_caching=False,
    )

    def generate(tokens: int) -> object:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        return llm.generate(prompts.tolist(), params, use_tqdm=False)

    return generate


def with_transformers(model: str, prompts: np.ndarray) -> Generate:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(device)
    ids = torch.tensor(prompts, device=device)

    def generate(tokens: int) -> object:
        options = {"max_new_tokens": tokens, "eos_token_id": None, "do_sample": False}
        output = network.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()
        assert output.shape[1] == PROMPT_TOKENS + tokens
        return output

    return generate


def step_seconds(generate: Generate) -> float:
    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        generate(tokens)
        return time.perf_counter() - start

    return (seconds(LONG) - seconds(SHORT)) / (LONG - SHORT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    prompts = np.random.default_rng(0).integers(100, 10_000, (SEQUENCES, PROMPT_TOKENS))
    contenders = {
        "transformers": with_transformers(options.model, prompts),
        "jaxinfer, 64 MiB pool": with_jaxinfer(options.model, prompts, SMALL_POOL),
        "jaxinfer, 4 GiB pool": with_jaxinfer(options.model, prompts, LARGE_POOL),
    }
    for generate in contenders.values():
        generate(SHORT)
    rounds = [list(map(step_seconds, contenders.values())) for _ in range(options.rounds)]

    for name, times in zip(contenders, zip(*rounds, strict=True), strict=True):
        step = statistics.median(times)
        print(f"{name:24} {1e3 * step:6.1f} ms a step {SEQUENCES / step:6.0f} tokens/s")
    speed = [theirs / large for theirs, _, large in rounds]
    pool = [large / small for _, small, large in rounds]
    for name, ratios in (("speed over transformers", speed), ("large pool over small", pool)):
        print(
            f"{name:24} {statistics.median(ratios):6.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )
    if statistics.median(speed) < MIN_SPEED_RATIO or statistics.median(pool) > MAX_POOL_RATIO:
        sys.exit(f"missed a target: speed >= {MIN_SPEED_RATIO}, pool <= {MAX_POOL_RATIO}")


if __name__ == "__main__":
    main()
