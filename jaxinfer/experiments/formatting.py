"""Formats metrics as text, for both the report and the terminal."""

import json
from itertools import chain
from typing import Any

from jaxinfer.experiments.metrics import Metrics

MISSING = "-"
MIB = 1 << 20
SHOWN_GROUPS = 200
SHARES = {
    "stopped": "stopped",
    "capped": "capped",
    "looped": "looped",
    "empty": "empty",
    "failed": "failed",
    "no_answer": "no answer",
    "unfinished_thought": "unfinished thought",
}


def estimate(metrics: Metrics, name: str = "score") -> str:
    """Formats a metric with its interval."""
    if metrics.get(name) is None:
        return MISSING
    interval = metrics.get(f"{name}_interval")
    return number(metrics[name]) + (
        " ({} to {})".format(*map(number, interval)) if interval else ""
    )


def number(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 100 else f"{value:.4g}"


def percent(share: float | None) -> str:
    """A share near 0 or 1 is not rounded to 0% or 100%, which would hide a few failures."""
    if share is None:
        return MISSING
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def density(metrics: Metrics) -> float:
    return metrics.get("attention_density") or 1.0


def is_sparse(metrics: Metrics) -> bool:
    return density(metrics) < 1


def cache_figures(metrics: Metrics) -> dict[str, str]:
    """Returns what the KV cache held after a prompt, on average, by the figures' labels."""
    if "kv_bytes_kept" not in metrics:
        return {}
    return {
        "tokens kept": f"{metrics['kv_tokens_kept']:,.0f}",
        "MiB kept": f"{metrics['kv_bytes_kept'] / MIB:.4g}",
        "cache read": percent(metrics["kv_share_read"]),
    }


def saves_cache(engine: dict[str, Any]) -> bool:
    """Whether an engine with these settings keeps or reads less of the KV cache."""
    has_method = engine.get("kv_compression") or engine.get("sparse_decode")
    return bool(has_method) or engine.get("kv_cache_dtype") == "fp8"


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def shortened(text: object, size: int) -> str:
    text = str(text)
    return text if len(text) <= size else f"{text[: size // 2]} [...] {text[-size // 2 :]}"


def estimates(metrics: Metrics) -> Metrics:
    """Adds each pass@k and its interval under a name of its own, like the other estimates."""
    named = dict(metrics)
    for k, value in metrics.get("pass_at_k", {}).items():
        named[f"pass@{k}"] = value
        named[f"pass@{k}_interval"] = metrics["pass_at_k_interval"][k]
    return named


def figures(metrics: Metrics) -> dict[str, str]:
    """Returns the figures that stand beside a score, by their labels. Only some apply to a run."""
    shown = {label: percent(metrics.get(name)) for name, label in SHARES.items()}
    if metrics.get("scorer_failed"):
        shown["scorer failed"] = percent(metrics["scorer_failed"])
    if thoughts := metrics.get("thoughts"):
        shown["tokens per thought"] = f"{metrics['reasoning_tokens'] / thoughts:,.0f}"
    return {label: text for label, text in shown.items() if text != MISSING}


def score_table(
    heading: str, rows: list[tuple[Any, Metrics]], with_cache: bool = False
) -> list[list[str]]:
    """The header comes first. A column that no row has a value for is left out."""
    groups = [estimates(metrics) for _, metrics in rows]
    columns = [
        (name, [f"{group[name]:,}" if name in group else MISSING for group in groups])
        for name in ("samples", "tokens")
    ]
    # Of all pass@k, a table has room only for the one that uses every sample.
    largest_ks = {max(map(int, group["pass_at_k"])) for group in groups if "pass_at_k" in group}
    for name in ("perplexity", "score", *(f"pass@{k}" for k in sorted(largest_ks)), "majority"):
        columns.append((f"{name} (95%)", [estimate(group, name) for group in groups]))
    shown = [figures(group) | (cache_figures(group) if with_cache else {}) for group in groups]
    for label in dict.fromkeys(chain.from_iterable(shown)):
        columns.append((label, [row.get(label, MISSING) for row in shown]))
    if any(map(is_sparse, groups)):
        columns.append(("density", [number(density(group)) for group in groups]))
    used = [[name, *cells] for name, cells in columns if set(cells) != {MISSING}]
    labels = [heading, *(str(label) for label, _ in rows)]
    return [list(row) for row in zip(labels, *used, strict=True)]


def breakdowns(metrics: Metrics) -> dict[str, list[tuple[str, Metrics]]]:
    """Returns the groups under each heading. The columns of `task.group_by` come first."""
    built_in = {
        label: [(str(group[label]), group) for group in metrics.get(f"by_{label}", ())]
        for label in ("subset", "length", "depth")
    }
    built_in["position"] = [
        (f"{group['start']} to {group['end'] - 1}", group)
        for group in metrics.get("by_position", ())
    ]
    by_column = {}
    for column, groups in metrics.get("by_column", {}).items():
        heading = f"column {column}" if column in built_in else column
        if len(groups) > SHOWN_GROUPS:
            heading += f" (the first {SHOWN_GROUPS} of {len(groups):,})"
        by_column[heading] = [
            (shortened(as_text(group["value"]), 60), group) for group in groups[:SHOWN_GROUPS]
        ]
    return {heading: rows for heading, rows in (by_column | built_in).items() if rows}


def summary_tables(metrics: Metrics) -> list[list[list[str]]]:
    """Returns a table for each column of `task.group_by`, or else for the first real breakdown."""
    groups = breakdowns(metrics)
    headings = list(groups)[: len(metrics.get("by_column", ()))]
    if not headings:
        headings = [next((heading for heading, rows in groups.items() if len(rows) > 1), "")]
    return [
        score_table(heading, [*groups.get(heading, ()), ("all", metrics)]) for heading in headings
    ]
