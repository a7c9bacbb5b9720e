"""95% intervals for means. Each value stands for one independent row."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

Interval = tuple[float, float]

ONE_SIDED_LEVEL = 0.975
MIN_EFFECTIVE_COUNT = 1.8
_FIXED_POINT_ONE = 1 << 100


class RunningMean:
    """The mean of values in a known range, and its interval, without keeping the values.

    The sums are fixed-point integers, so rounding errors do not add up and order does not matter.
    """

    def __init__(self, values: Iterable[float] = (), *, low: float = 0, high: float = 1) -> None:
        self._low = low
        self._high = high
        self.count = 0
        self._sum = 0
        self._sum_of_squares = 0
        self._min = math.inf
        self._max = -math.inf
        for value in values:
            self.add(value)

    def add(self, value: float) -> None:
        fixed = int(value * _FIXED_POINT_ONE)
        self.count += 1
        self._sum += fixed
        self._sum_of_squares += fixed * fixed
        self._min = min(self._min, value)
        self._max = max(self._max, value)

    @property
    def mean(self) -> float:
        return self._sum / _FIXED_POINT_ONE / self.count

    @property
    def interval(self) -> Interval:
        """Where every value is 0 or 1, this is Clopper and Pearson's interval."""
        return self._bound(self._max, self._low), self._bound(self._min, self._high)

    @property
    def _variance(self) -> float:
        spread = self.count * self._sum_of_squares - self._sum**2
        return spread / (self.count * _FIXED_POINT_ONE) ** 2

    def _bound(self, farthest: float, limit: float) -> float:
        """Gaffke's bound: a quantile of the Bayesian bootstrap's mean, with a row added at `limit`.

        A few rows can miss the rare ones that lie far from the rest, so their spread alone would
        give too narrow an interval. The added row stands for those, and its effect fades as rows
        are added. The bootstrap is not drawn: a beta distribution with its mean and variance takes
        its place, on a scale from 0 at the value `farthest` from the limit to 1 at the limit.
        """
        from scipy.special import betaincinv  # slow to import

        span = limit - farthest
        if abs(span) < 1e-9:  # Nearer than this, rounding would make the quantile NaN.
            return float(limit)
        rows = self.count + 1
        gap = (limit - self.mean) / span
        mean = 1 - gap * self.count / rows
        row_variance = (self._variance / span**2 + gap**2 / rows) * self.count / rows
        concentration = mean * (1 - mean) * (rows + 1) / row_variance - 1
        quantile = betaincinv(concentration * mean, concentration * (1 - mean), ONE_SIDED_LEVEL)
        return farthest + span * float(quantile)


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
