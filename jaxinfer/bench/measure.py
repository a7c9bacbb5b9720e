"""Runs workloads through `LLM.stream`, and times their tokens."""

import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax

from jaxinfer.bench.limits import Figures, Limits
from jaxinfer.bench.machine import measure_ceilings
from jaxinfer.bench.workloads import DEFAULT_WORK, BenchSettings, Workload, parse_workload
from jaxinfer.checkpoint.adapters.peft_files import split_off_adapter
from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.engine.startup import start
from jaxinfer.llm import LLM
from jaxinfer.outputs import Prompt
from jaxinfer.runner.devices import configure_jax, has_bfloat16


class Result(NamedTuple):
    """One workload's line of the report."""

    work: str
    measured: Figures  # Each figure is the median of the rounds.
    limit: Figures
    rounds: list[Figures]


class Bench:
    """One run of `jaxinfer bench`. Making it loads the model and checks that the work fits."""

    def __init__(self, config: EngineConfig, settings: BenchSettings) -> None:
        if config.distributed:
            raise ValueError("bench runs on one host; leave out distributed")
        self._settings = settings
        self._seed = config.seed or 0
        workloads = [parse_workload(name, self._seed) for name in settings.work or DEFAULT_WORK]
        configure_jax(config.gpu_memory_utilization)
        base, _ = split_off_adapter(config)
        self._spec = Checkpoint(base, has_bfloat16()).spec
        workloads = self._keep_fitting(
            workloads, self._spec.max_length, "max_model_len is {}; choose other --work"
        )
        # This needs device memory, so it comes before the KV cache is allocated.
        self.ceilings = measure_ceilings(self._spec.dtype)
        started = start(config)
        self.llm = LLM.from_started(started)
        max_length = started.input_processor.longest_output(Prompt([]))
        self._workloads = self._keep_fitting(
            workloads, max_length, "the KV pool ends a sequence at {}; raise kv_cache_memory_bytes"
        )
        weight_bytes = self.llm.stats().weight_bytes_per_device
        spec = started.engine.layout.spec
        self._limits = Limits(spec, started.config, weight_bytes, self.ceilings)

    def results(self) -> Iterator[Result]:
        for work in self._workloads:
            self._time(work)  # The first round compiles.
            rounds = [self._time(work) for _ in range(self._settings.rounds)]
            yield Result(work.name, _medians(rounds), self._limits.best_figures(work), rounds)

    def trace(self, folder: str) -> None:
        """Writes a JAX profile of one more round of each workload."""
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # Tracing Python would slow the host several times over.
        with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
            for work in self._workloads:
                with jax.profiler.TraceAnnotation(work.name):
                    self._time(work)

    def _time(self, work: Workload) -> Figures:
        """Times one round, in which all of the requests arrive at once."""
        sampling = self._settings.model_dump(include={"temperature", "top_p"})
        params = [
            SamplingParams(**sampling, seed=index, max_tokens=length, ignore_eos=True)
            for index, length in enumerate(work.output_lengths)
        ]
        prompts = work.prompts(self._spec.vocab_size, self._seed)
        self.llm.reset_prefix_cache()

        first_token_at: dict[int, float] = {}
        last_token_at: dict[int, float] = {}
        num_tokens = 0
        began = time.perf_counter()
        for delta in self.llm.stream(prompts, params):
            (output,) = delta.outputs
            if output.error:
                raise ValueError(f"work {work.name}: {output.error}")
            num_tokens += len(output.token_ids)
            index = int(delta.request_id)
            last_token_at[index] = time.perf_counter() - began
            first_token_at.setdefault(index, last_token_at[index])

        token_seconds = [
            (last_token_at[index] - first_token_at[index]) / (length - 1)
            for index, length in enumerate(work.output_lengths)
            if length > 1
        ]
        return Figures(
            tokens_per_second=num_tokens / max(last_token_at.values()),
            first_token_seconds=statistics.median_low(first_token_at.values()),
            token_seconds=statistics.median(token_seconds) if token_seconds else None,
        )

    def _keep_fitting(
        self, workloads: list[Workload], max_length: int, obstacle: str
    ) -> list[Workload]:
        """Drops default workloads that are too long. It raises if the user chose one, or if none
        would be left."""
        too_long = [work for work in workloads if work.longest > max_length]
        if too_long and (self._settings.work or too_long == workloads):
            work = too_long[0]
            raise ValueError(
                f"work {work.name} needs {work.longest} tokens, and {obstacle.format(max_length)}"
            )
        return [work for work in workloads if work not in too_long]


def _medians(rounds: list[Figures]) -> Figures:
    token_seconds = [each.token_seconds for each in rounds if each.token_seconds is not None]
    return Figures(
        statistics.median(each.tokens_per_second for each in rounds),
        statistics.median(each.first_token_seconds for each in rounds),
        statistics.median(token_seconds) if token_seconds else None,
    )
