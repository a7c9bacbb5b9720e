"""Measures decode at 32,768 tokens with each KV cache method.

python -m scripts.benchmarks.kv_cache

The model has random weights of 2 MiB, and 64 MiB of keys and values at that length. Each engine
reads its prompt once, and then they take turns to decode.
"""

import argparse
import json
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer import LLM, SamplingParams

CONFIG = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 1 << 16,
    "dtype": "bfloat16",
}
STEPS_PER_ROUND = 32
# A sparse prefill reads the prompt sooner, and changes nothing about the time of a decode.
QUICK_PREFILL = {"pattern": "a_shape", "sinks": 64, "local": 64, "min_tokens": 0, "segment": 1024}


def methods(budget: int) -> dict[str, dict[str, Any]]:
    return {
        "dense": {},
        "fp8": {"kv_cache_dtype": "fp8"},
        "snapkv": {"kv_compression": {"method": "snapkv", "budget": budget}},
        "pyramidkv": {"kv_compression": {"method": "pyramidkv", "budget": budget, "beta": 4}},
        "streaming_llm": {"kv_compression": {"method": "streaming_llm", "budget": budget}},
        "quest": {"sparse_decode": {"method": "quest", "budget": budget}},
    }


def time_decodes(folder: str, length: int, budget: int, rounds: int) -> None:
    prompt = np.random.default_rng(0).integers(1024, size=length).tolist()
    num_tokens = (rounds + 2) * STEPS_PER_ROUND
    params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True)
    shared: dict[str, Any] = {"max_model_len": length + num_tokens, "max_num_seqs": 1}
    streams = {
        name: LLM(
            folder, load_format="dummy", sparse_attention=QUICK_PREFILL, **shared, **settings
        ).stream(prompt, params)
        for name, settings in methods(budget).items()
    }

    def seconds_per_token(name: str) -> float:
        # The first of these steps ran while the other engines had their turns.
        next(streams[name])
        start = time.perf_counter()
        count = len(list(islice(streams[name], STEPS_PER_ROUND - 1)))
        seconds = time.perf_counter() - start
        time.sleep(0.1)  # Its step in flight must not slow the next engine.
        return seconds / count

    _prefill, *timed = (
        {name: seconds_per_token(name) for name in streams} for _ in range(rounds + 1)
    )
    for name in streams:
        milliseconds = 1000 * statistics.median(own[name] for own in timed)
        low, median, high = statistics.quantiles([own["dense"] / own[name] for own in timed])
        print(
            f"{name}: {milliseconds:.2f} ms a token, {median:.2f} times dense's speed "
            f"(quartiles {low:.2f} and {high:.2f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=32768)
    parser.add_argument("--budget", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        time_decodes(folder, options.length, options.budget, options.rounds)


if __name__ == "__main__":
    main()
