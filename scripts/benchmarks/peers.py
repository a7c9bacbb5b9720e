"""Compares speed in bf16 with transformers and, where they are installed, llama.cpp and vLLM.

    python -m scripts.benchmarks.peers [--work 'decode 8' ...] [--peers llama.cpp ...]

The engines take turns, so that a busy machine slows them alike. A decode time is the difference
between a long and a short generation, which leaves prefill out.
"""

import argparse
import importlib
import importlib.util
import statistics
import time
from typing import NamedTuple

from jaxinfer import LLM, SamplingParams
from jaxinfer.bench.workloads import Workload, parse_workload
from scripts.benchmarks.peer_engines import Generate, ours

# Each has its module, and the arguments of its `load`. Either of torch's dtypes can be the faster.
PEERS: dict[str, tuple[str, ...]] = {
    "transformers bf16": ("transformers", "bfloat16"),
    "transformers fp32": ("transformers", "float32"),
    "llama.cpp": ("llama_cpp",),
    "vLLM": ("vllm",),
}
TOP_P = "ours, top-p 0.9"
VOCAB_SIZE = 10_000
PROBE = "The three largest cities in France are"


class Case(NamedTuple):
    """A workload, and the speed-ups over each peer that jaxinfer should reach on it."""

    run: Workload
    baseline: Workload | None  # Its time is subtracted from the run's.
    targets: dict[str, float]

    @property
    def num_tokens(self) -> int:
        """Counts the output tokens, or the prompts' tokens in a case of prefill alone."""
        if self.baseline:
            return sum(self.run.output_lengths) - sum(self.baseline.output_lengths)
        _, prompts, outputs = self.run
        return sum(outputs if max(outputs) > 1 else prompts)


def decode(num_sequences: int, targets: dict[str, float]) -> Case:
    return Case(
        parse_workload(f"{num_sequences}x16x34"), parse_workload(f"{num_sequences}x16x2"), targets
    )


WORK = {
    "decode 1": decode(1, {"llama.cpp": 0.9}),
    "decode 8": decode(8, {"llama.cpp": 1.1}),
    "decode 32": decode(32, {"llama.cpp": 1.3}),
    "prefill 4096": Case(parse_workload("1x4096x1"), None, {"llama.cpp": 1.4}),
    "mixed 128": Case(parse_workload("mixed:128"), None, {}),
}


def time_workload(generate: Generate, work: Workload | None) -> float:
    if work is None:
        return 0
    prompts = work.prompts(VOCAB_SIZE, seed=0)
    start = time.perf_counter()
    outputs = generate(prompts, work.output_lengths)
    elapsed = time.perf_counter() - start
    assert list(map(len, outputs)) == work.output_lengths
    return elapsed


def compare(name: str, engines: dict[str, Generate], rounds: int) -> None:
    work = WORK[name]
    if not work.baseline:
        engines = {key: generate for key, generate in engines.items() if key != TOP_P}
    for key, generate in engines.items():  # jaxinfer compiles for each shape that it meets.
        time_workload(generate, work.run if key.startswith("ours") else work.baseline)
    times: dict[str, list[float]] = {key: [] for key in engines}
    for _ in range(rounds):
        for key, generate in engines.items():
            times[key].append(
                time_workload(generate, work.run) - time_workload(generate, work.baseline)
            )
    print(f"\n{name}")
    for key, engine_times in times.items():
        line = f"  {key:18} {work.num_tokens / statistics.median(engine_times):8.1f} tokens/s"
        if key != "ours":
            ratios = [
                theirs / mine for theirs, mine in zip(engine_times, times["ours"], strict=True)
            ]
            ratio = statistics.median(ratios)
            line += f"  takes {ratio:.2f} of our time ({min(ratios):.2f} to {max(ratios):.2f})"
            if target := work.targets.get(key):
                line += f"; target {target}: {'met' if ratio >= target else 'MISSED'}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()

    llm = LLM(options.model, **ours.SETTINGS)
    engines = {
        "ours": ours.make_generate(llm, SamplingParams),
        TOP_P: ours.make_generate(llm, SamplingParams, temperature=1, top_p=0.9),
    }
    probe = [llm.tokenize(PROBE).token_ids], [8]
    (expected,) = engines["ours"](*probe)
    for name in options.peers:
        module, *arguments = PEERS[name]
        if not importlib.util.find_spec(module):
            print(f"{name} is not installed")
            continue
        peer = importlib.import_module(f"scripts.benchmarks.peer_engines.with_{module}")
        engines[name] = peer.load(options.model, *arguments)
        same = sum(a == b for a, b in zip(expected, engines[name](*probe)[0], strict=True))
        print(f"{name} gives {same} of our {len(expected)} greedy tokens")
    for name in options.work:
        compare(name, engines, options.rounds)


if __name__ == "__main__":
    main()
