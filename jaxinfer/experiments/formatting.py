"""Formats metrics as text, for both the report and the terminal."""

from typing import Any

from jaxinfer.experiments.metrics import Metrics

ENDINGS = ("stopped", "capped", "looped", "empty", "failed")


def estimate(metrics: Metrics, name: str = "score") -> str:
    """Formats a metric with its interval."""
    if metrics.get(name) is None:
        return "-"
    interval = metrics.get(f"{name}_interval")
    return number(metrics[name]) + (
        " ({} to {})".format(*map(number, interval)) if interval else ""
    )


def number(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 100 else f"{value:.4g}"


def percent(share: float | None) -> str:
    """A share near 0 or 1 is not rounded to 0% or 100%, which would hide a few failures."""
    if share is None:
        return "-"
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def density(metrics: Metrics) -> float:
    return metrics.get("attention_density") or 1.0


def is_sparse(metrics: Metrics) -> bool:
    return density(metrics) < 1


def score_table(heading: str, rows: list[tuple[Any, Metrics]]) -> list[list[str]]:
    """The header comes first. A column that no row has a value for is left out."""
    columns = [(heading, [str(label) for label, _ in rows])]
    for name in ("samples", "tokens"):
        columns.append(
            (name, [f"{metrics[name]:,}" if name in metrics else "-" for _, metrics in rows])
        )
    for name in ("perplexity", "score"):
        columns.append((f"{name} (95%)", [estimate(metrics, name) for _, metrics in rows]))
    columns += [(name, [percent(metrics.get(name)) for _, metrics in rows]) for name in ENDINGS]
    if any(is_sparse(metrics) for _, metrics in rows):
        columns.append(("density", [number(density(metrics)) for _, metrics in rows]))
    used = [[name, *cells] for name, cells in columns if set(cells) != {"-"}]
    return [list(row) for row in zip(*used, strict=True)]


def breakdowns(metrics: Metrics) -> dict[str, list[tuple[str, Metrics]]]:
    groups = {
        label: [(str(group[label]), group) for group in metrics.get(f"by_{label}", ())]
        for label in ("subset", "length", "depth")
    }
    groups["position"] = [
        (f"{group['start']} to {group['end'] - 1}", group)
        for group in metrics.get("by_position", ())
    ]
    return {label: rows for label, rows in groups.items() if rows}
