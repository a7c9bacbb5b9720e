"""`jaxinfer compare`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from jaxinfer.cli.parser import POSITIONAL, parse
from jaxinfer.cli.terminal import print_table, printable
from jaxinfer.config.base import Settings
from jaxinfer.experiments.compare import Comparison, compare_runs
from jaxinfer.experiments.formatting import number


class CompareArguments(Settings):
    """Show how two runs differ: in their outputs, their settings and their scores."""

    a: Annotated[Path, POSITIONAL] = Field(description="a run's folder")
    b: Annotated[Path, POSITIONAL] = Field(description="another run's folder")


def main(arguments: list[str]) -> None:
    args = parse("compare", CompareArguments, arguments)
    comparison = compare_runs(args.a, args.b)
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
    summary = f"{same} of {comparison.paired} paired outputs have the same tokens"
    if comparison.same_but_for_logprobs:
        summary += f", {comparison.same_but_for_logprobs} of them with other logprobs"
    print(summary)


def _quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:38]}...{text[-38:]}"
