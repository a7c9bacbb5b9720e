"""95% intervals for means. Each value stands for one independent row."""

import math
from collections.abc import Sequence
from statistics import fmean

Interval = tuple[float, float]

ONE_SIDED_LEVEL = 0.975
MIN_EFFECTIVE_COUNT = 1.8


def share_interval(values: Sequence[float]) -> Interval:
    """Takes values from 0 to 1. Where all are 0 or 1, this is Clopper and Pearson's interval."""
    return _bounded_interval(values, 0, 1)


def difference_interval(differences: Sequence[float]) -> Interval:
    """Takes paired differences of values from 0 to 1."""
    return _bounded_interval(differences, -1, 1)


def mean_interval(values: Sequence[float], weights: Sequence[float] | None = None) -> Interval:
    """Returns Student's interval for two values or more. Unequal weights count as fewer values."""
    from scipy.special import stdtrit  # slow to import

    weights = weights or [1] * len(values)
    count = effective_count(weights)
    mean = fmean(values, weights)
    total = sum(weights)
    pairs = zip(values, weights, strict=True)
    squares = math.fsum((weight / total * (value - mean)) ** 2 for value, weight in pairs)
    margin = float(stdtrit(count - 1, ONE_SIDED_LEVEL)) * math.sqrt(squares * count / (count - 1))
    return mean - margin, mean + margin


def weighted_interval(values: Sequence[float], weights: Sequence[float]) -> Interval | None:
    """Returns None if the spread is unknown: all values are equal, or one outweighs the rest."""
    enough = len(set(values)) > 1 and effective_count(weights) >= MIN_EFFECTIVE_COUNT
    return mean_interval(values, weights) if enough else None


def effective_count(weights: Sequence[float]) -> float:
    return sum(weights) ** 2 / sum(weight**2 for weight in weights)


def _bounded_interval(values: Sequence[float], low: float, high: float) -> Interval:
    mirrored = [low + high - value for value in values]
    return low + high - _upper_bound(mirrored, high), _upper_bound(values, high)


def _upper_bound(values: Sequence[float], high: float) -> float:
    """Gaffke's bound: a quantile of the Bayesian bootstrap's mean, with one more row at `high`.

    A few rows can miss the rare ones that lie far from the rest, so their spread alone would give
    too narrow an interval. The added row stands for those, and its effect fades as rows are added.
    The bootstrap is not drawn: a beta distribution with its mean and variance takes its place.
    """
    from scipy.special import betaincinv  # slow to import

    least = min(values)
    if least >= high:
        return float(high)
    scaled = [(value - least) / (high - least) for value in (*values, high)]
    mean = fmean(scaled)
    variance = fmean((value - mean) ** 2 for value in scaled) / (len(scaled) + 1)
    concentration = mean * (1 - mean) / variance - 1
    quantile = betaincinv(concentration * mean, concentration * (1 - mean), ONE_SIDED_LEVEL)
    return least + (high - least) * float(quantile)
