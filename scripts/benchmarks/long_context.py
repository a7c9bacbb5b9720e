"""Measures the peak memory of a small model with random weights, at up to 131,072 tokens.

python -m scripts.benchmarks.long_context

Each length runs in a separate process. A 512-token run gives the baseline that Python, JAX and
the weights take, and the rest should grow no faster than the length.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MAX_LENGTH = 131_072
LENGTHS = (512, MAX_LENGTH // 10, MAX_LENGTH // 2, MAX_LENGTH)
NEW_TOKENS = 8
MAX_GROWTH = 1.25  # The bytes per token may grow so much from half the length to all of it.
CONFIG = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_LENGTH,
    "dtype": "float32",
}


def measure(folder: str, length: int) -> tuple[int, float]:
    """Returns the process's peak bytes, and the seconds that the request took."""
    # Every length starts cold, since a warm start imports and compiles less.
    os.environ["JAXINFER_CACHE_ROOT"] = f"{folder}/cache of {length}"
    from jaxinfer import LLM, SamplingParams

    llm = LLM(folder, load_format="dummy", max_model_len=length, max_num_seqs=1)
    prompt = [position * 7919 % 1024 for position in range(length - NEW_TOKENS)]
    start = time.perf_counter()
    (result,) = llm.generate(prompt, SamplingParams(ignore_eos=True), use_tqdm=False)
    assert (len(result.outputs[0].token_ids), result.outputs[0].error) == (NEW_TOKENS, None)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024), time.perf_counter() - start


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for length in LENGTHS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                peaks[length], seconds = fresh.submit(measure, folder, length).result()
            above = peaks[length] - peaks[LENGTHS[0]]
            print(
                f"{length:7} tokens {seconds:6.1f} s  peak {peaks[length] >> 20:5} MiB, "
                f"{above >> 20:4} above the baseline, {above / length:5.0f} bytes a token"
            )
    half, full = (peaks[length] - peaks[LENGTHS[0]] for length in LENGTHS[-2:])
    if full > 2 * MAX_GROWTH * half:
        sys.exit("memory grows faster than the length")


if __name__ == "__main__":
    main()
