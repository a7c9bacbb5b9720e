"""Measures the seconds from starting Python to the quickstart's first token, beside transformers.

python -m scripts.benchmarks.start

The model must be on disk. A cold start has empty caches, and a warm one has what the cold one left.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

TARGETS = {"cold": 2.0, "warm": 0.7}  # In multiples of transformers' time.
Stages = dict[str, float]


def with_jaxinfer(reached: Callable[[str], None], model: str, prompts: list[str]) -> None:
    from jaxinfer import LLM
    from jaxinfer.experiments.config_file import load_plan

    config = load_plan("quickstart").points[0].config
    reached("imports")
    llm = LLM(**config.engine.model_dump(exclude_unset=True))
    reached("loading")
    next(llm.stream([[{"role": "user", "content": text}] for text in prompts], config.sampling))


def with_transformers(
    dtype: str, reached: Callable[[str], None], model: str, prompts: list[str]
) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    reached("imports")
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    reached("loading")
    chats = [[{"role": "user", "content": text}] for text in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    network.generate(**inputs, max_new_tokens=1, do_sample=False)


# The baseline is whichever of these is faster on the machine.
PEERS = {f"transformers {own}": partial(with_transformers, own) for own in ("bfloat16", "float32")}
ENGINES: dict[str, Callable[..., None]] = {"jaxinfer": with_jaxinfer, **PEERS}


def first_token(engine: str, started: float, model: str, prompts: list[str]) -> None:
    """Runs in the new process, and prints the seconds of each stage as JSON."""
    stages: Stages = {}

    def reached(name: str) -> None:
        stages[name] = time.time() - started - sum(stages.values())

    ENGINES[engine](reached, model, prompts)
    reached("first steps")
    print(json.dumps({"in all": sum(stages.values())} | stages))


def in_new_process(engine: str, cache: str) -> Stages:
    from jaxinfer.experiments.config_file import load_plan

    config = load_plan("quickstart").points[0].config
    job = json.dumps([engine, time.time(), config.engine.model, config.task.prompts])
    environment = os.environ | {"JAXINFER_CACHE_ROOT": cache}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-P", __file__, "--job", job]
    output = subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        first_token(*json.loads(options.job))
        return
    engines = {"cold": "jaxinfer", **{peer: peer for peer in PEERS}, "warm": "jaxinfer"}
    rounds = []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append({name: in_new_process(own, cache) for name, own in engines.items()})
    peer = min(PEERS, key=lambda own: statistics.median(times[own]["in all"] for times in rounds))
    for name in engines:
        medians = {
            k: statistics.median(times[name][k] for times in rounds) for k in rounds[0][name]
        }
        line = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in medians.items())
        if target := TARGETS.get(name):
            ratios = [times[name]["in all"] / times[peer]["in all"] for times in rounds]
            ratio = statistics.median(ratios)
            line += f"; {ratio:.2f} times {peer} ({min(ratios):.2f} to {max(ratios):.2f})"
            line += f"; target {target}: {'met' if ratio <= target else 'MISSED'}"
        print(f"{name}: {line}")


if __name__ == "__main__":
    main()
