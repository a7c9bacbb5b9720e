"""Compares the engine's speed with that of an earlier commit.

python -m scripts.benchmarks.commit COMMIT

Each version runs in a separate process, and the two take turns at every workload.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

CHECKOUT = Path(__file__).resolve().parents[2]
GREEDY = {"temperature": 0}
_rng = np.random.default_rng(0)
# Each workload has its prompt lengths, output lengths and sampling settings.
WORK: dict[str, tuple[Any, Any, dict[str, Any]]] = {
    "decode, 1": ([8], [48], GREEDY),
    "decode, 8": ([2] * 8, [32] * 8, GREEDY),
    "decode, 32": ([2] * 32, [20] * 32, GREEDY),
    "decode, 32, top-k and top-p": ([2] * 32, [20] * 32, {"top_k": 50, "top_p": 0.9}),
    "prefill, 1,500": ([1500], [1], GREEDY),
    "8 mixed requests": (_rng.integers(16, 256, 8), _rng.integers(8, 32, 8), GREEDY),
}


def serve(model: str) -> None:
    """Times the work that each line of input names."""
    from jaxinfer import LLM, SamplingParams

    llm = LLM(model, enable_prefix_caching=False)
    for line in sys.stdin:
        prompt_lengths, output_lengths, settings = WORK[line.strip()]
        prompts = [list(range(100, 100 + length)) for length in prompt_lengths]
        params = [
            SamplingParams(**settings, seed=0, max_tokens=int(length), ignore_eos=True)
            for length in output_lengths
        ]
        start = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        print(time.perf_counter() - start, flush=True)


def start_worker(source: Path, model: str) -> subprocess.Popen[str]:
    command = [sys.executable, "-P", __file__, "--serve", "--model", model]
    environment = os.environ | {"PYTHONPATH": str(source)}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)


def time_work(process: subprocess.Popen[str], name: str) -> float:
    assert process.stdin and process.stdout
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5, help="after one to compile")
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK), metavar="NAME")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.model)
        return

    with tempfile.TemporaryDirectory() as folder:
        files = subprocess.check_output(["git", "archive", options.commit], cwd=CHECKOUT)
        subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
        with (
            start_worker(Path(folder), options.model) as old,
            start_worker(CHECKOUT, options.model) as new,
        ):
            print(f"time over that of {options.commit}: the median and the range")
            for name in options.work:
                rounds = [
                    (time_work(old, name), time_work(new, name)) for _ in range(1 + options.rounds)
                ]
                ratios = [after / before for before, after in rounds[1:]]
                median = statistics.median(ratios)
                print(
                    f"{name:28} {median:.2f} ({min(ratios):.2f} to {max(ratios):.2f})", flush=True
                )


if __name__ == "__main__":
    main()
