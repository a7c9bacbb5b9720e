"""Self-contained pages with no scripts. Jinja escapes every value, so model output stays text."""

import heapq
import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import jinja2

from jaxinfer.experiments import formatting
from jaxinfer.experiments.input_hash import INPUT, describe_rows
from jaxinfer.experiments.manifest import Manifest
from jaxinfer.experiments.metrics import Metrics
from jaxinfer.experiments.run_folder import REPORT, RunFolder
from jaxinfer.experiments.tasks.base import Prediction, Task
from jaxinfer.utils.dotted_keys import flattened

WORST_SAMPLES = 12
SHOWN_CHARACTERS = 1200
PREFILL_TIME = "prefill seconds per 1,000 tokens"


def write_run_report(task: Task, folder: RunFolder, manifest: Manifest, metrics: Metrics) -> None:
    figure = "perplexity" if "perplexity" in metrics else "score"
    worst = heapq.nsmallest(WORST_SAMPLES, folder.predictions(), key=_worst_first)
    ids = {str(prediction["id"]) for prediction in worst}
    prompts = describe_rows(task, ids, manifest.experiment[INPUT])
    settings = flattened({"config": manifest.config, "versions": manifest.versions})
    page = _render(
        "run.html",
        manifest=manifest,
        metrics=metrics,
        figure=figure,
        sections=[
            (label, formatting.score_table(label, rows), _chart(rows, figure))
            for label, rows in formatting.breakdowns(metrics).items()
        ],
        cells={
            (cell["length"], cell["depth"]): cell for cell in metrics.get("by_length_and_depth", ())
        },
        worst=[(prompts.get(str(prediction["id"])), prediction) for prediction in worst],
        settings={
            key.removeprefix("config."): json.dumps(value) for key, value in settings.items()
        },
    )
    folder.write_stream(REPORT, [page])


def sweep_report(name: str, entries: Sequence[dict[str, Any]], planned: int) -> str:
    rows = [(label_of(entry["choices"]), entry["metrics"]) for entry in entries]
    numbered = [(str(number), metrics) for number, (_, metrics) in enumerate(rows, start=1)]
    return _render(
        "sweep.html",
        name=name,
        planned=planned,
        runs=rows,
        table=formatting.score_table(
            "run", [(f"{n}. {label}", m) for n, (label, m) in enumerate(rows, start=1)]
        ),
        links=[f"./{quote(entry['folder'])}/{REPORT}" for entry in entries],
        charts={figure: _chart(numbered, figure) for figure in ("score", "perplexity")},
        by_density=_density_charts(numbered),
    )


def label_of(choices: dict[str, Any]) -> str:
    return ", ".join(
        f"{key}={_shortened(value if isinstance(value, str) else json.dumps(value), 60)}"
        for key, value in choices.items()
    )


def _worst_first(prediction: Prediction) -> tuple[bool, float, bool, bool, bool]:
    return (
        "error" not in prediction,
        prediction.get("score", 1),
        bool(prediction["prediction"].strip()),
        not prediction["looping"],
        prediction["finish_reason"] == "stop",
    )


def _chart(rows: list[tuple[str, Metrics]], figure: str) -> dict[str, Any] | None:
    """Heights are shares of the axis, which starts at 0."""
    rows = [(label, metrics) for label, metrics in rows if metrics.get(figure) is not None]
    if len(rows) < 2:
        return None
    top = 1 if figure == "score" else 1.25 * max(metrics[figure] for _, metrics in rows) or 1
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


def _density_charts(rows: list[tuple[str, Metrics]]) -> list[dict[str, Any]]:
    if not any(formatting.is_sparse(metrics) for _, metrics in rows):
        return []
    figure = "perplexity" if any("perplexity" in metrics for _, metrics in rows) else "score"
    # The time is divided by the tokens, since a resumed run has timed only some of its rows.
    timed = [
        (label, metrics | {PREFILL_TIME: 1000 * speed["prefill_seconds"] / speed["prompt_tokens"]})
        for label, metrics in rows
        if (speed := metrics["speed"] or {}).get("prefill_seconds") and speed["prompt_tokens"]
    ]
    return list(filter(None, [_chart(rows, figure), _chart(timed, PREFILL_TIME)]))


def _shortened(text: object, size: int = SHOWN_CHARACTERS) -> str:
    text = str(text)
    return text if len(text) <= size else f"{text[: size // 2]} [...] {text[-size // 2 :]}"


def _render(template: str, **values: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxinfer.experiments", "pages"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "estimate": formatting.estimate,
        "number": formatting.number,
        "percent": formatting.percent,
        "shortened": _shortened,
    }
    return pages.get_template(template).render(values)
