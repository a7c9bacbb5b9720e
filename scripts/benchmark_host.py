"""The host's time for a decode step of 256 sequences, with a device that takes none.

The scheduler, the requests and the tokenizer are real. The compiled programs are replaced by
arrays that are ready at once, so the time that JAX takes to launch them is left out.
"""

import argparse
import cProfile
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from jaxinfer import LLM, SamplingParams
from jaxinfer.replica import Inbox
from jaxinfer.runner.backbone import StepOutputs
from jaxinfer.runner.launched import LaunchedStep
from jaxinfer.runner.programs import Program
from jaxinfer.runner.runner import Runner
from jaxinfer.sampling.logprobs import Scores

SEQUENCES, PAGE, LONGEST, STEPS = 256, 64, 32768, 64
TARGET_MS = 2
# The smallest decoder, so that the pool can have the pages.
SHAPE = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 2,
    "max_position_embeddings": LONGEST + 4096,
}
# Context, waiting requests, and whether each token is streamed.
CASES = [(128, 0, False), (LONGEST, 0, False), (128, 10_000, False), (128, 0, True)]

rng = np.random.default_rng(0)
TOKENS = deque(rng.integers(100, 20_000, (64, SEQUENCES)))
ONES = np.ones(SEQUENCES, np.float32)
FINITE, RANKS = ONES > 0, ONES.astype(np.int32)
runner_seconds: Counter[str] = Counter()


def instant(program: Program, bucket: Any, *arguments: Any) -> Any:
    name = program._jitted.__name__
    if name.endswith("_step"):
        return arguments[1], StepOutputs(FINITE, None)
    if name == "_record":
        TOKENS.rotate()
        return *arguments[:2], Scores(TOKENS[0], -ONES, RANKS, FINITE, ONES)
    return ONES


def timed(owner: type, name: str) -> Any:
    method = getattr(owner, name)

    def wrapper(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = method(*arguments)
        runner_seconds[name] += time.perf_counter() - start
        return result

    return mock.patch.object(owner, name, wrapper)


def decoding(model: str, context: int, waiting: int, streamed: bool) -> Callable[[], Any]:
    """Returns a function that takes STEPS steps, once all of the prompts are computed."""
    llm = LLM(
        model,
        load_format="dummy",
        hf_overrides=SHAPE,
        max_num_seqs=SEQUENCES,
        max_num_batched_tokens=8192,
        block_size=PAGE,
        kv_cache_memory_bytes=8 * SEQUENCES * (LONGEST + 4096),
    )
    # Unequal, so that pages fill on different steps.
    lengths = [context + n % PAGE for n in range(SEQUENCES)] + [128] * waiting
    prompts = [rng.integers(100, 20_000, length).tolist() for length in lengths]
    params = SamplingParams(temperature=0.8, top_p=0.9, ignore_eos=True)
    requests = llm._requests(prompts, llm._intake.read_prompt, params)
    for request in requests:
        request.reports_each_token = streamed
    inbox: Inbox = {}
    llm._engine.add(requests, inbox)
    while len(requests[SEQUENCES - 1].samples[0].output.token_ids) < STEPS:
        llm._engine.step(inbox)
    assert llm.stats().running_sequences == SEQUENCES

    def steps() -> None:
        for _ in range(STEPS):
            llm._engine.step(inbox)
        for request in requests[:SEQUENCES]:  # so that unstreamed text is decoded too
            request.take_delta()

    steps()
    return steps


def milliseconds(steps: Callable[[], Any]) -> tuple[float, float]:
    """Planning, committing and detokenising; and making the runner's arrays and reading them."""
    runner_seconds.clear()
    start = time.perf_counter()
    steps()
    whole, runner = time.perf_counter() - start, runner_seconds.total()
    return 1e3 * (whole - runner) / STEPS, 1e3 * runner / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--profile", action="store_true", help="profile the first case instead")
    options = parser.parse_args()

    with (
        mock.patch.object(Program, "__call__", instant),
        mock.patch("jax.copy_to_host_async", lambda arrays: arrays),
        timed(Runner, "launch"),
        timed(LaunchedStep, "wait"),
    ):
        if options.profile:
            step = decoding(options.model, *CASES[0])
            print(milliseconds(step), min(milliseconds(step) for _ in range(options.rounds)))
            with cProfile.Profile() as profile:
                milliseconds(step)
            profile.print_stats("tottime")
            return
        steps = [decoding(options.model, *case) for case in CASES]
        rounds = [list(map(milliseconds, steps)) for _ in range(options.rounds)]
    print(f"ms a step: the median of {options.rounds} rounds, and the least; target {TARGET_MS}")
    for (context, waiting, streamed), times in zip(CASES, zip(*rounds, strict=True), strict=True):
        host, runner = (
            f"{statistics.median(part):5.2f} ({min(part):.2f})" for part in zip(*times, strict=True)
        )
        print(
            f"context {context:6}, {waiting:6} waiting, {'streamed' if streamed else 'whole':8}  "
            f"plan, commit and text {host}  runner's arrays {runner}"
        )


if __name__ == "__main__":
    main()
