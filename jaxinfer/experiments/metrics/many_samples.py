"""Scores a row from several samples of its prompt: pass@k and the majority vote."""

from collections import defaultdict
from collections.abc import Sequence
from math import comb, fsum
from statistics import fmean


def reported_ks(num_samples: int) -> list[int]:
    """Returns the powers of two below the number of samples, and that number."""
    return [*(1 << power for power in range((num_samples - 1).bit_length())), num_samples]


def pass_at_k(scores: Sequence[float], k: int) -> float:
    """Returns the best score among k samples, averaged over every way to choose them.

    With c right answers among n, this is the unbiased estimate 1 - C(n - c, k) / C(n, k).
    """
    choices = comb(len(scores), k)
    ranked = sorted(scores)
    # Each rise in the ranked scores is gained unless all k samples come from below it.
    rises = (
        (ranked[rank] - ranked[rank - 1]) * ((choices - comb(rank, k)) / choices)
        for rank in range(1, len(ranked))
        if ranked[rank] > ranked[rank - 1]
    )
    return min(ranked[0] + fsum(rises), ranked[-1])


def majority(scores: Sequence[float], votes: Sequence[str | None]) -> float:
    """Returns the score of the most common answer. A sample without an answer has no vote.

    Tied answers are averaged, which is what breaking the tie at random gives on average.
    """
    scores_by_answer = defaultdict(list)
    for score, vote in zip(scores, votes, strict=True):
        if vote is not None:
            scores_by_answer[vote.strip()].append(score)
    if not scores_by_answer:
        return fmean(scores)
    most_votes = max(map(len, scores_by_answer.values()))
    return fmean(fmean(group) for group in scores_by_answer.values() if len(group) == most_votes)
