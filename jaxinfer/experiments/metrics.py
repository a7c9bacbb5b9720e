"""Computes metrics.json from a run's predictions: the scores, and how the samples ended."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.experiments.intervals import share_interval, weighted_interval
from jaxinfer.experiments.manifest import FORMAT_VERSION
from jaxinfer.experiments.tasks.base import Prediction

Metrics = dict[str, Any]

FAILURES = ("error", "abort")
# A run warns when fewer of its samples stopped, or more of them looped.
MIN_STOPPED = 0.9
MAX_LOOPED = 0.05
FIRST_POSITIONS = 32  # After these, each range of positions is twice as long as the last.
BREAKDOWNS = {
    "by_subset": ("subset",),
    "by_length": ("length",),
    "by_depth": ("depth",),
    "by_length_and_depth": ("length", "depth"),
}


class Loss(NamedTuple):
    total: float
    tokens: int


class Outcome(NamedTuple):
    """The part of a prediction that the metrics need. It is small enough to keep for every row."""

    row: str
    score: float | None
    finish_reason: str
    looped: bool
    empty: bool
    truncated_tokens: int
    subset: str | None
    length: int
    depth: float | None
    losses: dict[int, Loss] | None  # by the end of a range of positions, if a text was scored
    density: float | None
    mass: np.ndarray | None  # by layer and head

    @classmethod
    def of(cls, prediction: Prediction) -> "Outcome":
        truncated = prediction.get("truncated_tokens", 0)
        logprobs = prediction.get("token_logprobs")
        return cls(
            str(prediction["id"]),
            prediction.get("score"),
            prediction["finish_reason"],
            prediction["looping"],
            "prediction" in prediction and _is_blank(prediction["prediction"]),
            truncated,
            prediction.get("subset"),
            prediction.get("length") or _power_of_two(prediction["prompt_tokens"] + truncated),
            prediction.get("depth"),
            None if logprobs is None else _losses_by_position(logprobs),
            prediction.get("attention_density", 1.0),
            np.array(mass, np.float32) if (mass := prediction.get("attention_mass")) else None,
        )

    @property
    def stopped(self) -> bool:
        return self.finish_reason == "stop"

    @property
    def ran_on(self) -> bool:
        """Whether the sample scored above 0 and then did not stop."""
        return bool(self.score) and not self.stopped and self.losses is None

    @property
    def loss(self) -> Loss:
        parts = (self.losses or {}).values()
        return Loss(math.fsum(part.total for part in parts), sum(part.tokens for part in parts))


def compute_metrics(predictions: Iterable[Prediction], speed: Metrics | None) -> Metrics:
    outcomes = list(map(Outcome.of, predictions))
    metrics = {"format_version": FORMAT_VERSION} | _summary(outcomes)
    metrics["finish_reasons"] = {
        reason: len(group) for (reason,), group in _grouped(outcomes, ("finish_reason",)).items()
    }
    metrics["truncated_tokens"] = sum(outcome.truncated_tokens for outcome in outcomes)
    if masses := [outcome.mass for outcome in outcomes if outcome.mass is not None]:
        metrics["attention_mass"] = np.mean(masses, axis=0, dtype=float).round(4).tolist()
    if any(outcome.losses is not None for outcome in outcomes):
        metrics |= _perplexity([outcome.loss for outcome in outcomes]) | _token_accuracy(outcomes)
        metrics["by_position"] = _by_position(outcomes)
    else:
        for name, labels in BREAKDOWNS.items():
            metrics[name] = [
                dict(zip(labels, key, strict=True)) | _summary(group)
                for key, group in _grouped(outcomes, labels).items()
            ]
    return metrics | {"warnings": _warnings(metrics), "speed": speed}


def row_means(
    outcomes: Iterable[Outcome], value: Callable[[Outcome], float | None]
) -> dict[str, float]:
    """The samples of one prompt are not independent, so each row counts once."""
    values = defaultdict(list)
    for outcome in outcomes:
        if (sample_value := value(outcome)) is not None:
            values[outcome.row].append(sample_value)
    return {row: fmean(sample_values) for row, sample_values in values.items()}


def _summary(outcomes: Sequence[Outcome]) -> Metrics:
    answers = [outcome for outcome in outcomes if outcome.losses is None]
    summary: Metrics = {
        "rows": len({outcome.row for outcome in outcomes}),
        "samples": len(outcomes),
        "scored": sum(outcome.score is not None for outcome in outcomes),
    }
    for name, means in {
        "score": row_means(outcomes, lambda outcome: outcome.score),
        "strict_score": row_means(answers, lambda o: o.score and o.score * o.stopped),
        "stopped": row_means(answers, lambda outcome: outcome.stopped),
    }.items():
        values = list(means.values())
        summary[name] = fmean(values) if values else None
        summary[f"{name}_interval"] = share_interval(values) if values else None
    shares: dict[str, Sequence[float]] = {
        "attention_density": [outcome.density for outcome in outcomes if outcome.density],
        "capped": [outcome.finish_reason == "length" for outcome in answers],
        "looped": [outcome.looped for outcome in answers],
        "empty": [outcome.empty for outcome in answers],
        "ran_on": [outcome.ran_on for outcome in answers],
        "failed": [outcome.finish_reason in FAILURES for outcome in outcomes],
        "truncated": [outcome.truncated_tokens > 0 for outcome in outcomes],
    }
    return summary | {name: fmean(each) if each else None for name, each in shares.items()}


def _warnings(metrics: Metrics) -> list[str]:
    def count(name: str) -> str:
        return f"{round(metrics[name] * metrics['samples'])} of {metrics['samples']} samples"

    warnings = []
    if metrics["stopped"] is not None and metrics["stopped"] < MIN_STOPPED:
        warnings.append(f"{count('stopped')} stopped by themselves; {count('capped')} hit the cap")
        if metrics["ran_on"]:
            warnings.append(
                f"{count('ran_on')} scored and then ran on; counted as wrong, they make the score "
                f"{metrics['strict_score']:.3f}, not {metrics['score']:.3f}"
            )
    if (metrics["looped"] or 0) > MAX_LOOPED:
        warnings.append(f"{count('looped')} ended in a loop")
    if metrics["empty"]:
        warnings.append(f"{count('empty')} are empty: they have no visible text")
    if metrics["failed"]:
        warnings.append(f"{count('failed')} failed")
    if metrics["truncated"]:
        warnings.append(
            f"{count('truncated')} lost the middle of their prompt, "
            f"{metrics['truncated_tokens']:,} tokens in all, and the evidence may have been there"
        )
    if 0 < metrics["scored"] < metrics["samples"]:
        warnings.append(
            f"only {metrics['scored']} of {metrics['samples']} samples have a reference"
        )
    return warnings


def _grouped(outcomes: Iterable[Outcome], labels: Sequence[str]) -> dict[Any, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        if None not in (key := tuple(getattr(outcome, label) for label in labels)):
            groups[key].append(outcome)
    return dict(sorted(groups.items()))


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


def _losses_by_position(logprobs: Sequence[float]) -> dict[int, Loss]:
    """The first logprob is that of position 1."""
    losses = {}
    start = 1
    end = FIRST_POSITIONS
    while part := logprobs[start - 1 : end - 1]:
        losses[end] = Loss(-math.fsum(part), len(part))
        start = end
        end *= 2
    return losses


def _is_blank(text: str) -> bool:
    """Spaces, control characters and zero-width characters show nothing."""
    return all(char.isspace() or unicodedata.category(char) in ("Cc", "Cf") for char in text)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
