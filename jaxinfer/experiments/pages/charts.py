"""Lays out the points of the charts that parts.html draws."""

from typing import Any

from jaxinfer.experiments import formatting
from jaxinfer.experiments.metrics import Metrics

PREFILL_TIME = "prefill seconds per 1,000 tokens"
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
            "density": formatting.density(metrics),
            "stopped": metrics.get("stopped") if figure == "score" else None,
        }
        for label, metrics in rows
    ]
    return {"figure": figure, "top": top, "points": points}


def density_charts(rows: list[tuple[str, Metrics]]) -> list[dict[str, Any]]:
    if not any(formatting.is_sparse(metrics) for _, metrics in rows):
        return []
    figure = "perplexity" if any("perplexity" in metrics for _, metrics in rows) else "score"
    # The time is divided by the tokens, since a resumed run has timed only some of its rows.
    timed = [
        (label, metrics | {PREFILL_TIME: 1000 * speed["prefill_seconds"] / speed["prompt_tokens"]})
        for label, metrics in rows
        if (speed := metrics["speed"] or {}).get("prefill_seconds") and speed["prompt_tokens"]
    ]
    return list(filter(None, [chart(rows, figure), chart(timed, PREFILL_TIME)]))


def pass_at_k_chart(metrics: Metrics) -> dict[str, Any] | None:
    rows = [
        (k, {"pass@k": value, "pass@k_interval": metrics["pass_at_k_interval"][k]})
        for k, value in metrics.get("pass_at_k", {}).items()
    ]
    return chart(rows, "pass@k")
