"""The lines of the report, and those of its "numbers" section."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from jaxinfer.outputs import Stats
from jaxinfer.verify.comparison import Comparison

Status = Literal["ok", "note", "warning", "FAILED"]


@dataclass(frozen=True)
class Finding:
    """One line of the report. Its `values` appear only in the JSON."""

    section: Literal["set-up", "numbers", "answers", "cause"]
    check: str
    status: Status
    detail: str
    values: dict[str, Any] = field(default_factory=dict)


def summarize_comparisons(comparisons: list[Comparison]) -> Iterator[Finding]:
    """Yields a finding for each name of a probe, and a note on it if its prompt was sparse."""
    by_name = defaultdict(list)
    for comparison in comparisons:
        by_name[comparison.probe.name].append(comparison)
    for name, group in by_name.items():
        yield _summarize_group(name, group)
        if (distance := group[0].distance_from_dense) is not None:
            density = group[0].probe.result.attention_density or 0
            detail = (
                f"that was under its own sparse mask, of density {density:.2f}; dense attention's "
                f"logprobs are {distance:.2g} away on average"
            )
            values = {"density": density, "from_dense": distance}
            yield Finding("numbers", name, "note", detail, values)


def _summarize_group(name: str, group: list[Comparison]) -> Finding:
    errors = [error for each in group for error in each.logprob_errors.values()]
    first_bad = _earliest([each.first_bad_position for each in group])
    wrong_greedy = _earliest([each.wrong_greedy_position for each in group])
    engine_errors = [each.engine_error for each in group if each.engine_error]

    values: dict[str, Any] = {"positions": len(errors), "first_bad_position": first_bad}
    parts = []
    if first_bad is not None:
        parts.append(f"differs from position {first_bad}")
    if wrong_greedy is not None:
        parts.append(f"greedy sampling took a wrong token at position {wrong_greedy}")
    if engine_errors:
        parts.append(engine_errors[0])
    if errors:
        median = float(np.median(errors))
        largest = float(np.max(errors))
        parts.append(f"{len(errors)} positions: median error {median:.2g}, largest {largest:.2g}")
        values |= {"median_error": median, "largest_error": largest}
    status: Status = "FAILED" if any(each.failed for each in group) else "ok"
    return Finding("numbers", name, status, "; ".join(parts), values)


def _earliest(positions: list[int | None]) -> int | None:
    return min((position for position in positions if position is not None), default=None)


def summarize_drafts(stats: Stats) -> Finding:
    """Warns if the probes accepted no draft, since they then say little about speculation."""
    status: Status = "ok"
    detail = f"{stats.accepted_tokens} of {stats.drafted_tokens} drafted tokens were accepted"
    if not stats.accepted_tokens:
        status = "warning"
        detail += ", so accepting one is not checked; add a --prompt that the drafts can follow"
    values = {"drafted": stats.drafted_tokens, "accepted": stats.accepted_tokens}
    return Finding("numbers", "speculation", status, detail, values)
