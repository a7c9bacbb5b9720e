"""`jaxinfer compare`."""

import sys
from pathlib import Path
from typing import Annotated

from pydantic import Field

from jaxinfer.cli.parser import POSITIONAL, parse
from jaxinfer.cli.terminal import print_table, printable, require_writable
from jaxinfer.config.base import Settings
from jaxinfer.experiments import compare_text
from jaxinfer.experiments.compare import Comparison, compare_runs, open_runs
from jaxinfer.experiments.compare_page import require_room_for_page, write_compare_page


class CompareArguments(Settings):
    """Show how runs differ from the first: in their outputs, their settings and their scores."""

    a: Annotated[Path, POSITIONAL] = Field(description="the folder of the baseline run")
    b: Annotated[Path, POSITIONAL] = Field(description="another run's folder")
    more: Annotated[list[Path], POSITIONAL] = Field([], description="further runs' folders")
    output: Path | None = Field(
        None, description="also write an HTML page, with the rows whose scores differ"
    )


def main(arguments: list[str]) -> None:
    args = parse("compare", CompareArguments, arguments)
    if args.output:
        require_writable(args.output)
        require_room_for_page(args.output)
    runs = open_runs([args.a, args.b, *args.more])
    comparisons = [compare_runs(runs[0], run) for run in runs[1:]]

    if args.more:
        print_table(compare_text.runs_table(runs))
        print()
    elif divergences := compare_text.divergences_table(comparisons[0]):
        print_table(divergences)
        print()
    if settings := compare_text.settings_table(runs):
        print_table(settings)
    else:
        print("the settings are the same")
    for comparison in comparisons:
        print()
        _print_comparison(comparison)
    if args.output:
        write_compare_page(args.output, comparisons)
        print(printable(f"\nsee {args.output}"))


def _print_comparison(comparison: Comparison) -> None:
    if differences := compare_text.differences_table(comparison):
        print_table(differences)
    else:
        print(f"{comparison.b.name} and {comparison.a.name} have no figures in common")
    for finding in compare_text.findings(comparison):
        print(finding)
    sys.stdout.flush()
    for warning in compare_text.warnings_about(comparison):
        print(printable(f"warning: {warning}"), file=sys.stderr)
