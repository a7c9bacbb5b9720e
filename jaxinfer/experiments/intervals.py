"""95% intervals for means. Each value stands for one independent row."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

Interval = tuple[float, float]

Z = NormalDist().inv_cdf(0.975)
MIN_EFFECTIVE_COUNT = 1.8


def share_interval(values: Sequence[float]) -> Interval:
    """For values from 0 to 1: Wilson's if they are right or wrong, or all alike; else Student's."""
    if not set(values) <= {0, 1} and len(set(values)) > 1:
        return _clipped(mean_interval(values), 0, 1)
    count, share = len(values), fmean(values)
    centre = (share * count + Z**2 / 2) / (count + Z**2)
    margin = Z * math.sqrt(share * (1 - share) * count + Z**2 / 4) / (count + Z**2)
    return _clipped((min(centre - margin, share), max(centre + margin, share)), 0, 1)


def difference_interval(differences: Sequence[float]) -> Interval:
    """For paired differences of such values: Bonett and Price's, or else Student's."""
    if not set(differences) <= {-1, 0, 1} and len(set(differences)) > 1:
        return _clipped(mean_interval(differences), -1, 1)
    # An imagined win and loss keep a few rows that all agree from looking like certainty.
    padded = [*differences, -1, 1]
    centre = fmean(padded)
    margin = Z * math.sqrt(fmean((value - centre) ** 2 for value in padded) / len(padded))
    return _clipped((centre - margin, centre + margin), -1, 1)


def mean_interval(values: Sequence[float], weights: Sequence[float] | None = None) -> Interval:
    """Student's, for two values or more. Unequal weights make them count as fewer."""
    from scipy.special import stdtrit  # slow to import

    weights = weights or [1] * len(values)
    count, centre, total = effective_count(weights), fmean(values, weights), sum(weights)
    pairs = zip(values, weights, strict=True)
    squares = math.fsum((weight / total * (value - centre)) ** 2 for value, weight in pairs)
    margin = float(stdtrit(count - 1, 0.975)) * math.sqrt(squares * count / (count - 1))
    return centre - margin, centre + margin


def weighted_interval(values: Sequence[float], weights: Sequence[float]) -> Interval | None:
    """None where the spread is unknown: all are alike, or one has nearly all the weight."""
    enough = len(set(values)) > 1 and effective_count(weights) >= MIN_EFFECTIVE_COUNT
    return mean_interval(values, weights) if enough else None


def effective_count(weights: Sequence[float]) -> float:
    return sum(weights) ** 2 / sum(weight**2 for weight in weights)


def _clipped(interval: Interval, low: float, high: float) -> Interval:
    return max(interval[0], low), min(interval[1], high)
