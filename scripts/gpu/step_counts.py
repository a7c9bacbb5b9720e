"""Takes counts from the real scheduler and runner, with Llama-3.1-8B's settings on an H100."""

from collections import Counter
from typing import Any
from unittest import mock

import numpy as np

from jaxinfer import LLM, SamplingParams
from jaxinfer.runner import step_inputs
from scripts.benchmarks.instant_device import instant_device, instant_llm

MAX_LENGTH = 131_072
POOL_TOKENS = 420_000  # 51 GiB
MEDIAN_PROMPTS = (250, 1000, 3000)
MEDIAN_OUTPUT = 200
SIGMA = 0.8  # This is the standard deviation of the lengths' logarithms.


def llama_on_an_h100() -> LLM:
    return instant_llm("llama-3.1-8b", POOL_TOKENS, MAX_LENGTH)


def prefill_padding(num_requests: int = 1000) -> float:
    """Returns padded tokens over real ones in steps with prompts, for the worst of three loads."""
    llm = llama_on_an_h100()
    bucket_for = step_inputs.bucket_for
    tokens: Counter[str] = Counter()

    def counted(shapes: Any, batch: Any, drafts: Any) -> step_inputs.Bucket:
        bucket = bucket_for(shapes, batch, drafts)
        if batch.chunks:
            tokens.update(real=batch.num_tokens, computed=bucket.tokens)
        return bucket

    def padding(median_prompt: int) -> float:
        rng = np.random.default_rng(median_prompt)
        prompt_lengths, output_lengths = (
            np.ceil(rng.lognormal(np.log(median), SIGMA, num_requests)).astype(int).tolist()
            for median in (median_prompt, MEDIAN_OUTPUT)
        )
        prompts = [rng.integers(1000, size=length).tolist() for length in prompt_lengths]
        params = [SamplingParams(max_tokens=length, ignore_eos=True) for length in output_lengths]
        tokens.clear()
        llm.generate(prompts, params, use_tqdm=False)
        return tokens["computed"] / tokens["real"]

    with instant_device(), mock.patch.object(step_inputs, "bucket_for", counted):
        return max(map(padding, MEDIAN_PROMPTS))


def decode_step_counts(**settings: Any) -> tuple[int, int]:
    """Returns the most programs and transfers in a step of 256 sequences with top-k and top-p.

    It runs for a page's length, so that every sequence gets a new page on the way.
    """
    llm = llama_on_an_h100()
    num_sequences = llm.config.max_num_seqs
    page_size = llm.config.block_size
    assert num_sequences and page_size
    prompts = [[number] * (1 + number % 16) for number in range(num_sequences)]
    params = SamplingParams(top_k=50, top_p=0.9, ignore_eos=True, **settings)
    programs = 0
    transfers = 0
    with instant_device() as counts:
        deltas = llm.stream(prompts, params)
        for step in range(2 + page_size):
            counts.clear()
            for _ in range(num_sequences):
                next(deltas)
            if step >= 2:
                programs = max(programs, counts["programs"])
                transfers = max(transfers, counts["uploads"] + counts["downloads"])
        deltas.close()
    return programs, transfers


def warmup_programs() -> int:
    """Counts the programs that `warmup()` hands to the compiler."""
    programs: set[Any] = set()
    llm = llama_on_an_h100()
    with (
        mock.patch(
            "jaxinfer.engine.engine.compile_all", lambda calls, _: programs.update(dict(calls))
        ),
        mock.patch("jaxinfer.runner.runner.Runner.warm_up"),
    ):
        llm.warmup()
    return len(programs)
