"""The metrics of a text that was scored window by window."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from jaxinfer.experiments.intervals import weighted_interval
from jaxinfer.experiments.metrics.outcome import FIRST_POSITIONS, Loss, Outcome
from jaxinfer.experiments.metrics.summary import Metrics


def perplexity_metrics(windows: Sequence[Outcome]) -> Metrics:
    metrics = _perplexity(window.loss for window in windows) | _token_accuracy(windows)
    return metrics | {"by_position": _by_position(windows)}


def _perplexity(windows: Iterable[Loss]) -> Metrics:
    """The interval takes windows as independent, so it needs two."""
    windows = [window for window in windows if window.tokens]
    means = [window.total / window.tokens for window in windows]
    sizes = [window.tokens for window in windows]
    interval = weighted_interval(means, sizes)
    return {
        "tokens": sum(sizes),
        "perplexity": bounded_exp(fmean(means, sizes)) if means else None,
        "perplexity_interval": interval and [bounded_exp(end) for end in interval],
    }


def _token_accuracy(windows: Sequence[Outcome]) -> Metrics:
    """Each token counts once, so that a short last window does not count as a whole one."""
    windows = [window for window in windows if window.loss.tokens]
    scores = [window.score or 0 for window in windows]
    sizes = [window.loss.tokens for window in windows]
    interval = weighted_interval(scores, sizes)
    return {
        "score": fmean(scores, sizes) if scores else None,
        "score_interval": interval and [min(max(end, 0), 1) for end in interval],
    }


def bounded_exp(value: float) -> float:
    """The result stays finite, since JSON has no infinity."""
    return math.exp(min(value, 700))


def _by_position(outcomes: Iterable[Outcome]) -> list[Metrics]:
    ranges = defaultdict(list)
    for outcome in outcomes:
        for end, loss in (outcome.losses or {}).items():
            ranges[end].append(loss)
    return [
        {"start": end // 2 if end > FIRST_POSITIONS else 1, "end": end} | _perplexity(losses)
        for end, losses in sorted(ranges.items())
    ]
