"""Lays out the points of the charts that parts.html draws."""

from collections.abc import Callable
from typing import Any

from jaxinfer.experiments import formatting
from jaxinfer.experiments.metrics import Metrics

PREFILL_TIME = "prefill seconds per 1,000 tokens"
DECODE_TIME = "decode milliseconds per token"
_FROM_0_TO_1 = ("score", "pass@k")


def chart(rows: list[tuple[str, Metrics]], figure: str) -> dict[str, Any] | None:
    """Heights are shares of the axis, which starts at 0."""
    rows = [(label, metrics) for label, metrics in rows if metrics.get(figure) is not None]
    if len(rows) < 2:
        return None
    top = 1 if figure in _FROM_0_TO_1 else 1.25 * max(metrics[figure] for _, metrics in rows) or 1
    points = [
        {
            "label": label,
            "title": formatting.estimate(metrics, figure),
            "value": metrics[figure] / top,
            "ends": [min(end / top, 1) for end in metrics.get(f"{figure}_interval") or ()],
            "stopped": metrics.get("stopped") if figure == "score" else None,
        }
        for label, metrics in rows
    ]
    return {"figure": figure, "top": top, "points": points}


def density_charts(rows: list[tuple[str, Metrics]]) -> list[dict[str, Any]]:
    if not any(formatting.is_sparse(metrics) for _, metrics in rows):
        return []
    # The time is divided by the tokens, since a resumed run has timed only some of its rows.
    timed = [
        (label, metrics | {PREFILL_TIME: 1000 * speed["prefill_seconds"] / speed["prompt_tokens"]})
        for label, metrics in rows
        if (speed := metrics["speed"] or {}).get("prefill_seconds") and speed["prompt_tokens"]
    ]
    charts = [
        _scatter(own, figure, "density", formatting.density, right=1)
        for own, figure in ((rows, _accuracy_of(rows)), (timed, PREFILL_TIME))
    ]
    return list(filter(None, charts))


def cache_charts(rows: list[tuple[str, Metrics]]) -> list[dict[str, Any]]:
    """Plots accuracy against the memory that a prompt keeps, and against the time of a token."""

    def mib_kept(metrics: Metrics) -> float:
        return metrics["kv_bytes_kept"] / formatting.MIB

    def milliseconds(metrics: Metrics) -> float:
        return 1000 * metrics["speed"]["decode_seconds"] / metrics["speed"]["decoded_tokens"]

    sized = [row for row in rows if "kv_bytes_kept" in row[1]]
    timed = [row for row in rows if (row[1]["speed"] or {}).get("decoded_tokens")]
    charts = [
        _scatter(sized, _accuracy_of(rows), "MiB of KV cache kept", mib_kept),
        _scatter(timed, _accuracy_of(rows), DECODE_TIME, milliseconds),
    ]
    return list(filter(None, charts))


def _accuracy_of(rows: list[tuple[str, Metrics]]) -> str:
    return "perplexity" if any("perplexity" in metrics for _, metrics in rows) else "score"


def _scatter(
    rows: list[tuple[str, Metrics]],
    figure: str,
    axis: str,
    measure: Callable[[Metrics], float],
    right: float | None = None,
) -> dict[str, Any] | None:
    """Places a chart's points along a second figure, as shares of an axis from 0 to `right`."""
    rows = [(label, metrics) for label, metrics in rows if metrics.get(figure) is not None]
    if not (found := chart(rows, figure)):
        return None
    values = [measure(metrics) for _, metrics in rows]
    right = right or max(values) or 1
    for point, value in zip(found["points"], values, strict=True):
        point["across"] = value / right
    return found | {"axis": axis, "right": right}


def pass_at_k_chart(metrics: Metrics) -> dict[str, Any] | None:
    rows = [
        (k, {"pass@k": value, "pass@k_interval": metrics["pass_at_k_interval"][k]})
        for k, value in metrics.get("pass_at_k", {}).items()
    ]
    return chart(rows, "pass@k")
