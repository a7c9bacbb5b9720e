"""`jaxinfer score`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from jaxinfer.cli.parser import POSITIONAL
from jaxinfer.cli.run import parse_with_overrides, print_summary, require_scores
from jaxinfer.config.base import Settings
from jaxinfer.experiments.rescore_run import score_run


class ScoreArguments(Settings):
    """Score a finished run again, into a new folder. No model loads, and the run stays as it is."""

    run: Annotated[str, POSITIONAL] = Field(description="the run's folder")
    overrides: Annotated[list[str], POSITIONAL] = Field(
        [], description="the new scoring and folder, like task.metric=f1 output_dir=runs/f1"
    )


def main(arguments: list[str]) -> None:
    args = parse_with_overrides("score", ScoreArguments, arguments)
    result = score_run(Path(args.run).expanduser(), args.overrides)
    print_summary(result)
    require_scores(result)
