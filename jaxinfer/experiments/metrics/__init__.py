"""Computes metrics.json in one pass over a run's predictions, holding one row at a time."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np

from jaxinfer.experiments.intervals import RunningMean
from jaxinfer.experiments.manifest import FORMAT_VERSION
from jaxinfer.experiments.metrics.breakdowns import Breakdowns
from jaxinfer.experiments.metrics.outcome import FAILURES, Outcome
from jaxinfer.experiments.metrics.perplexity import perplexity_metrics
from jaxinfer.experiments.metrics.summary import Metrics, Summary, row_figures
from jaxinfer.experiments.metrics.warnings import warnings_about
from jaxinfer.tasks import Prediction

__all__ = ["FAILURES", "Metrics", "compute_metrics"]

LISTED_SCORE_ERRORS = 20


def compute_metrics(predictions: Iterable[Prediction], speed: Metrics | None) -> Metrics:
    """The samples of a row must come one after another, as they do in a finished run."""
    overall = Summary()
    breakdowns = Breakdowns()
    totals = _RunTotals()
    for _, row in groupby(map(Outcome.of, predictions), attrgetter("row")):
        samples = list(row)
        figures = row_figures(samples)
        for summary in (overall, *breakdowns.summaries_of(samples[0])):
            summary.add_row(samples, figures)
        totals.add_row(samples)

    metrics = {"format_version": FORMAT_VERSION} | overall.metrics() | totals.metrics()
    metrics |= perplexity_metrics(totals.windows) if totals.windows else breakdowns.metrics()
    return metrics | {"warnings": warnings_about(metrics), "speed": speed}


class _RunTotals:
    """Gathers the figures that are given for the whole run, and not for each group of rows."""

    def __init__(self) -> None:
        # Perplexity's windows are kept, since the limit on a text's size bounds their number.
        self.windows: list[Outcome] = []
        self._finish_reasons: Counter[str] = Counter()
        self._truncated_tokens = 0
        self._score_errors: list[Metrics] = []
        # These are the scores if each sample that the scorer failed on were wrong, or were right.
        self._lowest_score = RunningMean()
        self._highest_score = RunningMean()
        self._mass_sum = np.zeros(())
        self._mass_count = 0

    def add_row(self, samples: Sequence[Outcome]) -> None:
        scores = [sample.score for sample in samples if sample.score is not None]
        unknown = sum(sample.flags["scorer_failed"] for sample in samples)
        if count := len(scores) + unknown:
            self._lowest_score.add(sum(scores) / count)
            self._highest_score.add((sum(scores) + unknown) / count)
        for sample in samples:
            self._add_sample(sample)

    def _add_sample(self, sample: Outcome) -> None:
        self._finish_reasons[sample.finish_reason] += 1
        self._truncated_tokens += sample.truncated_tokens
        if sample.losses is not None:
            self.windows.append(sample)
        if sample.score_error and len(self._score_errors) < LISTED_SCORE_ERRORS:
            self._score_errors.append(sample.score_error)
        if sample.mass is not None:
            self._mass_sum = self._mass_sum + sample.mass
            self._mass_count += 1

    def metrics(self) -> Metrics:
        metrics: Metrics = {
            "finish_reasons": dict(sorted(self._finish_reasons.items())),
            "truncated_tokens": self._truncated_tokens,
        }
        if self._score_errors:
            metrics["score_errors"] = self._score_errors
            metrics["score_bounds"] = (self._lowest_score.mean, self._highest_score.mean)
        if self._mass_count:
            metrics["attention_mass"] = (self._mass_sum / self._mass_count).round(4).tolist()
        return metrics
