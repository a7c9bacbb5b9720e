"""Writes report.html, for a run and for a sweep."""

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from jaxinfer.experiments import formatting
from jaxinfer.experiments.input_hash import INPUT
from jaxinfer.experiments.manifest import Manifest
from jaxinfer.experiments.metrics import Metrics
from jaxinfer.experiments.pages import render
from jaxinfer.experiments.pages.charts import cache_charts, chart, density_charts, pass_at_k_chart
from jaxinfer.experiments.pages.samples import sample_listing, with_prompts
from jaxinfer.experiments.run_folder import REPORT, RunFolder
from jaxinfer.tasks import Task
from jaxinfer.utils.dotted_keys import flattened


def write_run_report(task: Task, folder: RunFolder, manifest: Manifest, metrics: Metrics) -> None:
    figure = "perplexity" if "perplexity" in metrics else "score"
    predictions = with_prompts(folder.predictions(), task, manifest.experiment[INPUT])
    settings = flattened({"config": manifest.config, "versions": manifest.versions})
    saves_cache = formatting.saves_cache(manifest.config["engine"])
    page = render(
        "run.html",
        manifest=manifest,
        metrics=metrics,
        figure=figure,
        cache_figures=formatting.cache_figures(metrics) if saves_cache else {},
        pass_at_k=pass_at_k_chart(metrics),
        sections=[
            (label, formatting.score_table(label, rows), chart(rows, figure))
            for label, rows in formatting.breakdowns(metrics).items()
        ],
        cells={
            (cell["length"], cell["depth"]): cell for cell in metrics.get("by_length_and_depth", ())
        },
        settings={
            key.removeprefix("config."): json.dumps(value) for key, value in settings.items()
        },
        listing=sample_listing(predictions, metrics),
    )
    folder.write_stream(REPORT, page)


def write_sweep_report(
    folder: RunFolder, entries: Sequence[dict[str, Any]], planned: int, with_cache: bool
) -> None:
    rows = [(label_of(entry["choices"]), entry["metrics"]) for entry in entries]
    numbered = [(str(number), metrics) for number, (_, metrics) in enumerate(rows, start=1)]
    page = render(
        "sweep.html",
        name=folder.path.name,
        planned=planned,
        runs=rows,
        table=formatting.score_table(
            "run", [(f"{n}. {label}", m) for n, (label, m) in enumerate(rows, start=1)], with_cache
        ),
        links=[f"./{quote(entry['folder'])}/{REPORT}" for entry in entries],
        charts={figure: chart(numbered, figure) for figure in ("score", "perplexity")},
        scatters=density_charts(numbered) + (cache_charts(numbered) if with_cache else []),
    )
    folder.write_stream(REPORT, page)


def label_of(choices: dict[str, Any]) -> str:
    return ", ".join(
        f"{key}={formatting.shortened(formatting.as_text(value), 100)}"
        for key, value in choices.items()
    )
