"""Checks that a call's time and memory are linear in its prompts, on a device that takes no time.

python -m scripts.benchmarks.many_prompts

Each size runs in a new process, for its peak memory. It exits 1 if a prompt costs over 1.5 times
as much in the largest call as in the smallest.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from jaxinfer import SamplingParams
from scripts.benchmarks.instant_device import instant_device, instant_llm

MAX_GROWTH = 1.5
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True)


def measure(model: str, num_prompts: int) -> tuple[float, float]:
    """Returns the microseconds of CPU time and the bytes of peak memory for each prompt."""
    prompts = [f"Question {number}: what is {number} plus one?" for number in range(num_prompts)]
    with instant_device():
        llm = instant_llm(model, pool_tokens=1 << 18, max_length=2048)
        for size in (1, 10, 100, 1000):  # These trace the programs.
            llm.generate(prompts[:size], PARAMS, use_tqdm=False)
        memory_before = resident_bytes()
        started = time.process_time()
        results = llm.generate(prompts, PARAMS, use_tqdm=False)
        seconds = time.process_time() - started
    assert [result.prompt for result in results] == prompts
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1e6 * seconds / num_prompts, (peak - memory_before) / num_prompts


def resident_bytes() -> int:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rounds = [
            [
                pool.submit(measure, options.model, num_prompts).result()
                for num_prompts in options.counts
            ]
            for _ in range(options.rounds)
        ]
    print("prompts  µs a prompt  bytes a prompt")
    medians = []
    for num_prompts, runs in zip(options.counts, zip(*rounds, strict=True), strict=True):
        medians.append([statistics.median(values) for values in zip(*runs, strict=True)])
        print(f"{num_prompts:7} {medians[-1][0]:12.0f} {medians[-1][1]:15.0f}")
    ratios = [last / first for first, last in zip(medians[0], medians[-1], strict=True)]
    print(f"{'ratio':7} {ratios[0]:12.2f} {ratios[1]:15.2f}")
    sys.exit(max(ratios) > MAX_GROWTH)


if __name__ == "__main__":
    main()
