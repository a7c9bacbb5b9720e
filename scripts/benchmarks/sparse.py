"""Compares sparse prefill with dense, on SmolLM2-135M-Instruct in bf16. The two take turns.

python -m scripts.benchmarks.sparse

It first times one layer's attention alone, on a random index that loads the heads evenly. Then it
times whole prefills of English text through `LLM`, where vertical-slash chooses the index.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np

from jaxinfer import LLM, SamplingParams
from jaxinfer.runner.devices import configure_jax
from pallas_kernels import (
    BLOCK,
    Span,
    attended_pairs,
    make_index,
    prefill_attention,
    sparse_prefill_attention,
)
from scripts.gpu.check.batches import Heads, random_batch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADS = Heads(3, 3, 64, 16)
TRAINED_LENGTH = 8192
LONG_PROMPT = 32768
DENSITY = 0.1
PATTERN = {"vertical": 500, "slash": 160, "min_tokens": 0}
MIN_ATTENTION_RATIO = 3
MIN_PREFILL_RATIO = 2


def compare(name: str, density: float, rounds: list[tuple[float, float]]) -> float:
    """Prints the dense and sparse seconds of the rounds, and returns the median speed-up."""
    ratios = [dense / sparse for dense, sparse in rounds]
    dense, sparse = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{name:18} density {density:.3f}  dense {dense:6.1f} s  sparse {sparse:6.1f} s  "
        f"{statistics.median(ratios):.2f} times faster ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )
    return statistics.median(ratios)


def attention_alone(rounds: int) -> float:
    batch = random_batch(HEADS, [LONG_PROMPT], [LONG_PROMPT])
    span = Span(*np.int32([0, LONG_PROMPT]))
    num_heads = batch.queries.shape[1]
    blocks = (
        np.random.default_rng(0).random((num_heads, LONG_PROMPT // BLOCK, LONG_PROMPT // BLOCK))
        < DENSITY
    )
    index = make_index(
        blocks, np.zeros((num_heads, 0), int), np.zeros((num_heads, 1, 0), bool), span, None
    )
    sparse_arrays = batch.queries, batch.pages, batch.page_table[0], span, index

    def timer(operation: Callable[..., jax.Array], arrays: Any) -> Callable[[], float]:
        compiled = jax.jit(partial(operation, options=HEADS.options)).lower(*arrays).compile()

        def seconds() -> float:
            start = time.perf_counter()
            compiled(*arrays).block_until_ready()
            return time.perf_counter() - start

        return seconds

    dense = timer(prefill_attention, batch)
    sparse = timer(sparse_prefill_attention, sparse_arrays)
    density = attended_pairs(index, span, None).mean() / (LONG_PROMPT * (LONG_PROMPT + 1) / 2)
    return compare(
        f"attention, {LONG_PROMPT}", density, [(dense(), sparse()) for _ in range(rounds)]
    )


def whole_prefill(length: int, rounds: int) -> float:
    settings: dict[str, Any] = {"max_model_len": length + 1, "enable_prefix_caching": False}
    if length >= TRAINED_LENGTH:
        stretched = {"factor": length / TRAINED_LENGTH + 0.01, "rope_type": "yarn"}
        settings["hf_overrides"] = {
            "rope_scaling": stretched | {"original_max_position_embeddings": TRAINED_LENGTH}
        }
    dense = LLM(MODEL, **settings)
    sparse = LLM(MODEL, sparse_attention=PATTERN, **settings)
    prompt = dense.tokenize("\n".join(topics.values())).token_ids[:length]
    densities = []

    def seconds(llm: LLM) -> float:
        before = llm.stats().prefill_seconds
        (result,) = llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
        densities.append(result.attention_density or 0)
        return llm.stats().prefill_seconds - before

    times = [(seconds(dense), seconds(sparse)) for _ in range(rounds)]
    return compare(f"prefill, {length}", densities[-1], times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="*", default=[1024, 2048, LONG_PROMPT])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--long-rounds", type=int, default=1, help=f"for {LONG_PROMPT} tokens or more"
    )
    options = parser.parse_args()
    configure_jax(gpu_memory_utilization=0.9)  # JAX starts here before an engine can do this.
    missed = attention_alone(options.rounds) < MIN_ATTENTION_RATIO
    for length in options.lengths:
        ratio = whole_prefill(
            length, options.rounds if length < LONG_PROMPT else options.long_rounds
        )
        missed |= length >= LONG_PROMPT and ratio < MIN_PREFILL_RATIO
    if missed:
        sys.exit(f"missed a target: attention {MIN_ATTENTION_RATIO}, prefill {MIN_PREFILL_RATIO}")


if __name__ == "__main__":
    main()
