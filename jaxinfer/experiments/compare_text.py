"""Puts comparisons with one baseline into tables and sentences, for the terminal and the page."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from jaxinfer.experiments.compare import Comparison, StoredRun
from jaxinfer.experiments.formatting import number
from jaxinfer.experiments.manifest import BEFORE_THE_SETTING
from jaxinfer.utils.dotted_keys import flattened

Table = list[list[str]]  # The header comes first.


def runs_table(runs: Sequence[StoredRun]) -> Table:
    return [["run", "folder"], *([run.name, str(run.path)] for run in runs)]


def settings_table(runs: Sequence[StoredRun]) -> Table | None:
    """Lists the settings, files, versions and devices in which any of the runs differ."""
    settings = [
        BEFORE_THE_SETTING | flattened(run.manifest.config | run.manifest.environment)
        for run in runs
    ]
    baseline = runs[0].manifest
    for run, values in zip(runs, settings, strict=True):
        for name, (baseline_hash, run_hash) in baseline.different_files(run.manifest).items():
            # The runs that are not found to differ from the baseline have its files.
            for others in settings:
                others.setdefault(name, baseline_hash[:12])
            values[name] = run_hash[:12]
    rows = []
    for key in dict.fromkeys(key for values in settings for key in values):
        row = [values.get(key) for values in settings]
        if key != "output_dir" and any(value != row[0] for value in row):
            rows.append([key, *map(_quoted, row)])
    return [["setting", *(run.name for run in runs)], *rows] if rows else None


def divergences_table(comparison: Comparison) -> Table | None:
    header = ["id", "sample", "first differs at token", "after"]
    rows = [
        [_quoted(x.id), str(x.sample), str(x.token), *map(_quoted, (x.shared, x.a, x.b))]
        for x in comparison.divergences
    ]
    return [[*header, comparison.a.name, comparison.b.name], *rows] if rows else None


def differences_table(comparison: Comparison) -> Table | None:
    header = ["", "rows", comparison.a.name, comparison.b.name, "paired difference", "95% interval"]
    rows = []
    for name, (a, b, change, interval, num_rows) in comparison.differences.items():
        form = "x{:.4f}" if name == "perplexity" else "{:+.3f}"
        ends = " to ".join(map(form.format, interval or ()))
        rows.append([name, str(num_rows), number(a), number(b), form.format(change), ends])
    return [header, *rows] if rows else None


def findings(comparison: Comparison) -> Iterator[str]:
    if comparison.flips:
        higher = sum(flip.b > flip.a for flip in comparison.flips)
        lower = len(comparison.flips) - higher
        rows = comparison.differences["score"].rows
        yield f"{comparison.b.name} scores higher on {higher} of {rows} rows, and lower on {lower}"
    same = comparison.paired - len(comparison.divergences)
    summary = f"{same} of {comparison.paired} paired outputs have the same tokens"
    if comparison.same_but_for_logprobs:
        summary += f", {comparison.same_but_for_logprobs} of them with other logprobs"
    yield summary


def warnings_about(comparison: Comparison) -> Iterator[str]:
    for run in (comparison.a, comparison.b):
        count = len(run.offsets)
        if count < run.manifest.samples:
            yield f"{run.name} is unfinished: {count} of {run.manifest.samples} samples"
        if count > comparison.paired:
            yield f"{count - comparison.paired} samples are in {run.name} alone"
    if comparison.other_ground_truths:
        yield f"{comparison.other_ground_truths} pairs have different ground truths"
    if comparison.scorer_failures:
        yield f"the scores leave out {comparison.scorer_failures} pairs that a scorer failed on"
    a = comparison.a.manifest
    b = comparison.b.manifest
    same_model = "model_files" not in a.different_files(b)
    if same_model and a.original_rope_length != b.original_rope_length:
        yield (
            "the runs extend RoPE at different lengths; an older jaxinfer did so for every sequence"
        )
    if a.prompts_hash != b.prompts_hash:
        yield "the runs' tokenized prompts differ"


def _quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:38]}...{text[-38:]}"
