"""The sampler's results while the device may still be computing them, and joining them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxinfer.sampling import logprobs
from jaxinfer.scheduler.batch import NOT_FINITE, REJECTED, ScoredTokens

TopTokens = list[tuple[int, float]]


@dataclass(slots=True)
class PendingScores:
    """What one launch gives for some of a step's rows."""

    places: Sequence[int]  # Where its rows are among the step's.
    hidden_indices: np.ndarray
    scores: logprobs.Scores
    top: logprobs.TopLogprobs | None = None
    reports_logits: bool = False
    whole_rows: dict[int, np.ndarray] = field(default_factory=dict)  # Logits, where all are wanted.
    errors: dict[int, str] = field(default_factory=dict)

    def wait(self) -> ScoredTokens:
        num_rows = len(self.places)
        token_ids, values, ranks, lse, *raw = np.asarray(self.scores)[:, :num_rows]
        lse = lse.view(np.float32)
        scored = ScoredTokens(token_ids.tolist(), values.view(np.float32).tolist(), ranks.tolist())
        if raw:
            scored.raw_logprobs = raw[0].view(np.float32).tolist()
        if self.reports_logits:
            scored.offsets = np.where(token_ids == NOT_FINITE, 0, lse).tolist()
        if self.top is not None:
            top_ids, top_values = np.asarray(self.top)[:, :num_rows]
            scored.top = list(map(_not_dropped, top_ids, top_values.view(np.float32)))
            for row, logits in self.whole_rows.items():
                if token_ids[row] != NOT_FINITE:
                    order = np.argsort(-logits, kind="stable")
                    scored.top[row] = _not_dropped(order, logits[order] - lse[row])
        for row, message in self.errors.items():
            if token_ids[row] != REJECTED:
                scored.token_ids[row] = NOT_FINITE
                scored.errors[self.places[row]] = message
        return scored


def wait_for_all(parts: list[PendingScores]) -> ScoredTokens:
    """Puts the parts' rows in their places. All parts have the same columns."""
    results = [part.wait() for part in parts]
    if len(results) == 1:
        return results[0]
    order = np.argsort([place for part in parts for place in part.places]).tolist()
    joined = ScoredTokens()
    for column in ("token_ids", "logprobs", "ranks", "top", "offsets", "raw_logprobs"):
        if values := [value for result in results for value in getattr(result, column) or ()]:
            setattr(joined, column, [values[index] for index in order])
    for result in results:
        joined.errors |= result.errors
    return joined


def _not_dropped(token_ids: np.ndarray, values: np.ndarray) -> TopTokens:
    """Takes values that fall. A token that a filter has dropped has no logprob to report."""
    pairs = list(zip(token_ids.tolist(), values.tolist(), strict=True))
    while pairs and pairs[-1][1] < logprobs.DROPPED / 2:
        pairs.pop()
    return pairs
