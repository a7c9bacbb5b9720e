"""`jaxinfer compare`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxinfer.cli.terminal import print_table, printable
from jaxinfer.experiments.compare import Comparison, compare_runs
from jaxinfer.experiments.formatting import number


def compare(
    a: Annotated[Path, typer.Argument(help="A run's folder.")],
    b: Annotated[Path, typer.Argument(help="Another.")],
) -> None:
    """Show how two runs differ: in their outputs, their settings and their scores."""
    comparison = compare_runs(a, b)
    if comparison.divergences:
        print_table(
            [["id", "sample", "first differs at token", "after", "A", "B"]]
            + [
                [_quoted(x.id), str(x.sample), str(x.token), *map(_quoted, (x.shared, x.a, x.b))]
                for x in comparison.divergences
            ]
        )
        print()
    if comparison.settings:
        rows = [[key, *map(_quoted, values)] for key, values in comparison.settings.items()]
        print_table([["setting", "A", "B"], *rows])
    else:
        print("the settings are the same")
    print()
    _print_figures(comparison)
    sys.stdout.flush()
    for warning in comparison.warnings:
        print(printable(f"warning: {warning}"), file=sys.stderr)


def _print_figures(comparison: Comparison) -> None:
    table = [["", "rows", "A", "B", "paired difference", "95% interval"]]
    for name, (a, b, change, interval, rows) in comparison.differences.items():
        form = "x{:.4f}" if name == "perplexity" else "{:+.3f}"
        ends = " to ".join(map(form.format, interval or ()))
        table.append([name, str(rows), number(a), number(b), form.format(change), ends])
    if comparison.differences:
        print_table(table)
    same = comparison.paired - len(comparison.divergences)
    other_logprobs = comparison.same_but_for_logprobs
    print(
        f"{same} of {comparison.paired} paired outputs have the same tokens"
        + f", {other_logprobs} of them with other logprobs" * bool(other_logprobs)
    )


def _quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:38]}...{text[-38:]}"
