"""Measures the seconds from starting Python to the quickstart's first token.

python -m scripts.benchmarks.start

The model must be on disk. A cold start has an empty compilation cache, and a warm one a full one.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

TARGETS = {"cold": 30, "warm": 10}


def first_token(started: float) -> None:
    """Runs in the new process, and prints the seconds of each stage as JSON."""
    stages: dict[str, float] = {}

    def reached(name: str) -> None:
        stages[name] = time.time() - started - sum(stages.values())

    from jaxinfer import LLM
    from jaxinfer.experiments.config_file import load_plan

    config = load_plan("quickstart").points[0].config
    reached("imports")
    llm = LLM(**config.engine.model_dump(exclude_unset=True))
    reached("loading")
    chats = [[{"role": "user", "content": prompt}] for prompt in config.task.prompts]
    next(llm.stream(chats, config.sampling))
    reached("first steps")
    print(json.dumps({"in all": sum(stages.values())} | stages))


def in_new_process(cache: str) -> dict[str, float]:
    command = [sys.executable, "-P", __file__, "--started", str(time.time())]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"  # The default cache has this.
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--started", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.started:
        first_token(options.started)
        return
    rounds = []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append({state: in_new_process(cache) for state in TARGETS})
    for state, target in TARGETS.items():
        medians = {
            k: statistics.median(times[state][k] for times in rounds) for k in rounds[0][state]
        }
        stages = ", ".join(f"{name} {seconds:.1f}" for name, seconds in medians.items())
        print(f"{state}: {stages}; target {target}")


if __name__ == "__main__":
    main()
