"""`jaxinfer run`."""

import sys
import textwrap
from itertools import islice
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from jaxinfer.cli.parser import POSITIONAL, parse
from jaxinfer.cli.terminal import print_table, printable
from jaxinfer.config.base import Settings
from jaxinfer.experiments import formatting
from jaxinfer.experiments.config_file import load_plan
from jaxinfer.experiments.input_hash import INPUT, describe_rows
from jaxinfer.experiments.metrics import FAILURES
from jaxinfer.experiments.report import label_of
from jaxinfer.experiments.run_folder import REPORT
from jaxinfer.experiments.sweep import execute

if TYPE_CHECKING:
    from jaxinfer.experiments.run import Result
    from jaxinfer.experiments.tasks.base import Task

SHOWN_SAMPLES = 8


class RunArguments(Settings):
    """Run an experiment from a config. The same command resumes it."""

    config: Annotated[str, POSITIONAL] = Field(
        description="a YAML file, a run's manifest.json, or a shipped config such as passkey"
    )
    overrides: Annotated[list[str], POSITIONAL] = Field(
        [], description="changes to it, like sampling.temperature=0.7"
    )


def main(arguments: list[str]) -> None:
    args = parse("run", RunArguments, arguments)
    plan = load_plan(args.config, args.overrides)
    finished = []
    try:
        for planned, result in execute(plan):
            if not plan.sweep_folder and result.metrics["score"] is None:
                _print_samples(planned.config.task, result)
            _print_summary(result)
            finished.append((label_of(planned.choices), result))
    except KeyboardInterrupt:
        print("interrupted: finished rows are kept, and the same command resumes", file=sys.stderr)
        raise
    if plan.sweep_folder and finished:
        print()
        rows = [(label, result.metrics) for label, result in finished]
        print_table(formatting.score_table("run", rows))
    for _, result in finished:
        if result.metrics["failed"]:
            failed = (x for x in result.folder.predictions() if x["finish_reason"] in FAILURES)
            errors = [sample.get("error", "it was aborted") for sample in failed]
            raise ValueError(f"{len(errors)} samples failed, the first because {errors[0]}")


def _print_samples(task: "Task", result: "Result") -> None:
    samples = list(islice(result.folder.predictions(), SHOWN_SAMPLES))
    ids = {str(sample["id"]) for sample in samples}
    prompts = describe_rows(task, ids, result.manifest.experiment[INPUT])
    for sample in samples:
        prompt = prompts.get(str(sample["id"]), "")[:1000]
        print(printable(f"> {textwrap.shorten(prompt, 100, placeholder='...')}"))
        print(printable(sample["prediction"]))
        print(f"[{sample['finish_reason']}, {len(sample['token_ids'])} tokens]\n")


def _print_summary(result: "Result") -> None:
    metrics = result.metrics
    if metrics["score"] is not None:
        groups = formatting.breakdowns(metrics)
        label = next((label for label, rows in groups.items() if len(rows) > 1), "")
        print_table(formatting.score_table(label, [*groups.get(label, ()), ("all", metrics)]))
    endings = ", ".join(f"{count} {reason}" for reason, count in metrics["finish_reasons"].items())
    endings = "" if metrics["stopped"] is None else f" ({endings})"
    print(printable(f"{metrics['samples']} samples{endings}: see {result.folder.path / REPORT}"))
    sys.stdout.flush()
    for warning in metrics["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
