"""Running workloads through `LLM.stream`, and timing their tokens."""

import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax

from jaxinfer.bench.limits import Figures, Limits
from jaxinfer.bench.machine import measure_ceilings
from jaxinfer.bench.workloads import DEFAULT_WORK, BenchSettings, Workload, workload
from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.engine.startup import start
from jaxinfer.llm import LLM
from jaxinfer.outputs import Prompt
from jaxinfer.runner.devices import configure_jax, has_bfloat16


class Result(NamedTuple):
    work: str
    measured: Figures  # medians of the rounds
    limit: Figures
    rounds: list[Figures]


class Bench:
    def __init__(self, config: EngineConfig, settings: BenchSettings) -> None:
        if config.distributed:
            raise ValueError("bench runs on one host; leave out distributed")
        self._settings, self._seed = settings, config.seed or 0
        work = [workload(name, self._seed) for name in settings.work or DEFAULT_WORK]
        configure_jax(config.gpu_memory_utilization)
        self._spec = Checkpoint(config, has_bfloat16()).spec
        work = self._fitting(
            work, self._spec.max_length, "max_model_len is {}; choose other --work"
        )
        self.ceilings = measure_ceilings(self._spec.dtype)  # before the pool takes the memory
        started = start(config)
        self.llm = LLM.from_started(started)
        room = started.input_processor.longest_output(Prompt([]))
        self._work = self._fitting(
            work, room, "the KV pool ends a sequence at {}; raise kv_cache_memory_bytes"
        )
        held = self.llm.stats().weight_bytes_per_device
        self._limits = Limits(started.engine.layout.spec, started.config, held, self.ceilings)

    def results(self) -> Iterator[Result]:
        for work in self._work:
            _, *rounds = (self.time(work) for _ in range(1 + self._settings.rounds))
            medians = [own[0] and statistics.median(own) for own in zip(*rounds, strict=True)]
            yield Result(work.name, Figures(*medians), self._limits.of(work), rounds)

    def trace(self, folder: str) -> None:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # it would slow the host several times over
        with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
            for work in self._work:
                with jax.profiler.TraceAnnotation(work.name):
                    self.time(work)

    def time(self, work: Workload) -> Figures:
        """All of the requests arrive at once."""
        sampling = self._settings.model_dump(include={"temperature", "top_p"})
        params = [
            SamplingParams(**sampling, seed=number, max_tokens=count, ignore_eos=True)
            for number, count in enumerate(work.output_lengths)
        ]
        prompts = work.prompts(self._spec.vocab_size, self._seed)
        self.llm.reset_prefix_cache()
        first: dict[int, float] = {}
        last: dict[int, float] = {}
        began = time.perf_counter()
        tokens = 0
        for delta in self.llm.stream(prompts, params):
            (output,), number = delta.outputs, int(delta.request_id)
            if output.error:
                raise ValueError(f"work {work.name}: {output.error}")
            tokens += len(output.token_ids)
            last[number] = time.perf_counter() - began
            first.setdefault(number, last[number])
        gaps = [
            (last[number] - first[number]) / (count - 1)
            for number, count in enumerate(work.output_lengths)
            if count > 1
        ]
        return Figures(
            tokens / max(last.values()),
            statistics.median_low(first.values()),
            statistics.median(gaps) if gaps else None,
        )

    def _fitting(self, work: list[Workload], most: int, obstacle: str) -> list[Workload]:
        """Default work that is too long is left out."""
        too_long = [own for own in work if own.longest > most]
        if too_long and (self._settings.work or too_long == work):
            name, needed = too_long[0].name, too_long[0].longest
            raise ValueError(f"work {name} needs {needed} tokens, and {obstacle.format(most)}")
        return [own for own in work if own not in too_long]
