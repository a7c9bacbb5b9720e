"""Measures the host's time for a decode step of 256 sequences, with a device that takes none.

python -m scripts.benchmarks.host

It covers scheduling, the step's arrays, committing and text, and leaves out the time that JAX takes
to launch a program.
"""

import argparse
import cProfile
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxinfer import SamplingParams
from jaxinfer.engine.request import Inbox
from scripts.benchmarks.instant_device import SAMPLED_IDS, instant_device, instant_llm

NUM_SEQUENCES = 256
PAGE_SIZE = 64
NUM_STEPS = 64
MILLION = 1 << 20
ROOM_FOR_OUTPUT = 2048


class Case(NamedTuple):
    """The state of the engine while its decode steps are timed."""

    context: int = 128
    waiting: tuple[int, ...] = ()  # These are the lengths of prompts that find no room.
    streamed: bool = False

    @property
    def target_ms(self) -> int:
        return 3 if self.streamed else 2


CASES = {
    "contexts of 128": Case(),
    "contexts of 32,768": Case(context=32768),
    "10,000 requests waiting": Case(waiting=(128,) * 10_000),
    "a million tokens waiting": Case(waiting=(MILLION,)),
    "every token streamed": Case(streamed=True),
}


def start_decoding(model: str, case: Case) -> Callable[[], None]:
    """Returns a function that takes NUM_STEPS steps, once all of the prompts are computed."""
    # The long prompt must wait for pages, and not for a slot, or the cache would never be asked.
    num_running = NUM_SEQUENCES - 1 if MILLION in case.waiting else NUM_SEQUENCES
    pool_tokens = max(NUM_SEQUENCES * (case.context + ROOM_FOR_OUTPUT), MILLION + ROOM_FOR_OUTPUT)
    llm = instant_llm(model, pool_tokens, max([case.context, *case.waiting]) + ROOM_FOR_OUTPUT)
    rng = np.random.default_rng(0)
    # The lengths are unequal, so that pages fill on different steps.
    lengths = [case.context + n % PAGE_SIZE for n in range(num_running)] + list(case.waiting)
    prompts = [rng.integers(*SAMPLED_IDS, length).tolist() for length in lengths]
    params = SamplingParams(temperature=0.8, top_p=0.9, ignore_eos=True)
    requests = llm._requests(prompts, llm._input_processor.read_prompt, params, lora=None)
    for request in requests:
        request.reports_each_token = case.streamed
    inbox: Inbox = {}
    llm._engine.add(requests, inbox)
    while len(requests[num_running - 1].completions[0].output.token_ids) < NUM_STEPS:
        llm._engine.step(inbox)

    def steps() -> None:
        for _ in range(NUM_STEPS):
            llm._engine.step(inbox)
        for request in requests[:num_running]:  # This detokenizes what is not streamed.
            request.take_delta()
        assert llm.stats().running_sequences == num_running

    steps()
    return steps


def ms_per_step(steps: Callable[[], None]) -> float:
    start = time.perf_counter()
    steps()
    return 1e3 * (time.perf_counter() - start) / NUM_STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=9, choices=range(1, 13), metavar="1..12")
    parser.add_argument("--profile", choices=CASES, help="profile this case instead")
    options = parser.parse_args()

    with instant_device():
        if options.profile:
            steps = start_decoding(options.model, CASES[options.profile])
            with cProfile.Profile() as profile:
                steps()
            profile.print_stats("tottime")
            return
        runs = [start_decoding(options.model, case) for case in CASES.values()]
        rounds = [list(map(ms_per_step, runs)) for _ in range(options.rounds)]
    print(f"ms a step: the median of {options.rounds} rounds, the least, and the target")
    for (name, case), times in zip(CASES.items(), zip(*rounds, strict=True), strict=True):
        print(f"{name:26} {statistics.median(times):5.2f} {min(times):5.2f}  {case.target_ms}")


if __name__ == "__main__":
    main()
