"""Sums up any set of rows: a whole run, or one group of it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import fsum
from statistics import fmean
from typing import Any

from jaxinfer.experiments.intervals import RunningMean
from jaxinfer.experiments.metrics.many_samples import majority, pass_at_k, reported_ks
from jaxinfer.experiments.metrics.outcome import Outcome

Metrics = dict[str, Any]

PASS_AT = "pass@"
SHARES = (
    "capped",
    "looped",
    "empty",
    "ran_on",
    "failed",
    "truncated",
    "no_answer",
    "unfinished_thought",
    "scorer_failed",
)


def row_figures(samples: Sequence[Outcome]) -> dict[str, float]:
    """The samples of one prompt are not independent, so a row adds one value to each mean."""
    scores = [sample.score for sample in samples if sample.score is not None]
    figures = {"score": fmean(scores)} if scores else {}
    if samples[0].losses is not None:
        return figures
    figures["stopped"] = fmean([sample.stopped for sample in samples])
    if scores:
        stopped_total = fsum(sample.score or 0 for sample in samples if sample.stopped)
        figures["strict_score"] = stopped_total / len(scores)
    # A sample that the scorer failed on might have been the best one, or have won the vote.
    if len(scores) == len(samples) > 1:
        figures |= {f"{PASS_AT}{k}": pass_at_k(scores, k) for k in reported_ks(len(scores))}
        figures["majority"] = majority(scores, [sample.vote for sample in samples])
    return figures


class Summary:
    """Takes the same memory however many rows are added."""

    def __init__(self) -> None:
        self._rows = 0
        self._samples = 0
        self._scored = 0
        self._reasoning_tokens = 0
        self._flags: Counter[tuple[str, bool]] = Counter()
        self._density = RunningMean()
        self._cache: dict[str, RunningMean] = defaultdict(RunningMean)
        self._means: dict[str, RunningMean] = defaultdict(RunningMean)

    def add_row(self, samples: Sequence[Outcome], figures: dict[str, float]) -> None:
        self._rows += 1
        for name, value in figures.items():
            self._means[name].add(value)
        for sample in samples:
            self._samples += 1
            self._scored += sample.score is not None
            self._reasoning_tokens += sample.reasoning_tokens
            self._flags.update(sample.flags.items())
            if sample.density:
                self._density.add(sample.density)
            for name, value in sample.cache.items():
                self._cache[name].add(value)

    def metrics(self) -> Metrics:
        metrics: Metrics = {"rows": self._rows, "samples": self._samples, "scored": self._scored}
        for name in ("score", "strict_score", "stopped"):
            metrics |= self._estimate(name)
        if "majority" in self._means:
            metrics |= self._pass_at_k() | self._estimate("majority")
        metrics["attention_density"] = self._density.mean if self._density.count else None
        metrics |= {name: values.mean for name, values in self._cache.items()}
        metrics |= {name: self._share(name) for name in SHARES}
        if thoughts := self._applicable("unfinished_thought"):
            metrics |= {"thoughts": thoughts, "reasoning_tokens": self._reasoning_tokens}
        return metrics

    def _estimate(self, name: str) -> Metrics:
        values = self._means.get(name)
        return {name: values and values.mean, f"{name}_interval": values and values.interval}

    def _pass_at_k(self) -> Metrics:
        by_k = {
            name.removeprefix(PASS_AT): values
            for name, values in self._means.items()
            if name.startswith(PASS_AT)
        }
        return {
            "pass_at_k": {k: values.mean for k, values in by_k.items()},
            "pass_at_k_interval": {k: values.interval for k, values in by_k.items()},
        }

    def _share(self, flag: str) -> float | None:
        applicable = self._applicable(flag)
        return self._flags[flag, True] / applicable if applicable else None

    def _applicable(self, flag: str) -> int:
        return self._flags[flag, True] + self._flags[flag, False]
