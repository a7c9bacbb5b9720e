"""A model's shape with random weights, run and timed through the public `LLM` API."""

import statistics
import time
from typing import Any

import numpy as np

from jaxinfer import LLM, SamplingParams
from scripts.gpu.check.engine_paths import lacks_matmul_kernel
from scripts.gpu.check.profiles import profile

TOY_SHAPE = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 1000}
TOY_SETTINGS = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 32}
PROMPT_VOCAB_SIZE = 1000
ROUNDS = 3
PROFILED_STEPS = 8


class DummyEngine:
    """An `LLM` with random weights, whose `time_*` methods return rows for the report."""

    def __init__(
        self, toy: bool, model: str = "llama-3.1-8b", toy_shape: Any = None, **settings: Any
    ) -> None:
        if toy:
            settings = settings | TOY_SETTINGS | {"hf_overrides": TOY_SHAPE | (toy_shape or {})}
        started = time.perf_counter()
        self.llm = LLM(model, load_format="dummy", **settings)
        stats = self.llm.stats()
        self.start_up_row = {
            "name": "start-up",
            "seconds": time.perf_counter() - started,
            "backend": stats.attention_backend,
            "matmul_backend": self.llm.stats().matmul_backend,
            "pool_tokens": stats.pages_total * self.llm.config.block_size,
            "ok": toy
            or (stats.attention_backend == "pallas" and not lacks_matmul_kernel(self.llm)),
        }
        self._rng = np.random.default_rng(0)

    def random_prompts(self, lengths: list[int]) -> list[list[int]]:
        return [self._rng.integers(PROMPT_VOCAB_SIZE, size=length).tolist() for length in lengths]

    def seconds(self, prompts: list[list[int]], params: list[SamplingParams]) -> float:
        started = time.perf_counter()
        results = self.llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - started
        for result, request_params in zip(results, params, strict=True):
            (output,) = result.outputs
            if len(output.token_ids) != request_params.max_tokens:
                raise RuntimeError(f"a request ended early: {output.error or output.finish_reason}")
        return seconds

    def time_prefill(self, length: int) -> dict[str, Any]:
        def run() -> float:
            return self.seconds(self.random_prompts([length]), [exactly(1)])

        first_call = run()
        seconds = statistics.median(run() for _ in range(ROUNDS))
        return {
            "name": f"prefill, {length}",
            "first_call_s": first_call,
            "ms": 1e3 * seconds,
            "tokens/s": length / seconds,
            "profile": profile(run),
        }

    def time_decode(self, prompts: list[list[int]], steps: int, **sampling: Any) -> dict[str, Any]:
        """A step's time is the difference between a short output and one that is `steps` longer.

        The prompts come from the prefix cache, so all of the sequences decode in every such step.
        """

        def run(num_tokens: int) -> float:
            return self.seconds(prompts, [exactly(num_tokens, **sampling)] * len(prompts))

        first_calls = run(1) + run(2) + run(2 + steps)
        before = self.llm.stats()
        seconds = statistics.median((run(2 + steps) - run(2)) / steps for _ in range(ROUNDS))
        after = self.llm.stats()
        settings = "".join(f", {name} {value}" for name, value in sampling.items())
        return {
            "name": f"decode, {len(prompts)} x {len(prompts[0])}{settings}",
            "first_calls_s": first_calls,
            "ms": 1e3 * seconds,
            "tokens/s": len(prompts) / seconds,
            "preemptions": after.preemptions - before.preemptions,
            "compilations": after.compilations - before.compilations,
            "profile": profile(lambda: run(1 + min(steps, PROFILED_STEPS))),
        }


def exactly(num_tokens: int, **sampling: Any) -> SamplingParams:
    """Asks for exactly so many tokens, which are greedy unless `sampling` says otherwise."""
    return SamplingParams(**{"temperature": 0} | sampling, max_tokens=num_tokens, ignore_eos=True)
