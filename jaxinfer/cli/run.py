"""`jaxinfer run`."""

import re
import sys
import textwrap
from itertools import islice
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from jaxinfer.cli.dry_run import print_dry_runs
from jaxinfer.cli.parser import POSITIONAL, Arguments, field_name, parse
from jaxinfer.cli.terminal import print_table, printable
from jaxinfer.config.base import Settings
from jaxinfer.experiments import formatting
from jaxinfer.experiments.config_file import load_plan
from jaxinfer.experiments.config_keys import TOP_KEYS, homes_of
from jaxinfer.experiments.input_hash import INPUT, describe_rows
from jaxinfer.experiments.metrics import FAILURES
from jaxinfer.experiments.report import label_of
from jaxinfer.experiments.run_folder import REPORT
from jaxinfer.experiments.sweep import execute

if TYPE_CHECKING:
    from jaxinfer.experiments.run import Result
    from jaxinfer.tasks import Task

SHOWN_SAMPLES = 8


class RunArguments(Settings):
    """Run an experiment from a config. The same command resumes it."""

    config: Annotated[str, POSITIONAL] = Field(
        description="a YAML file, a run's manifest.json, or a shipped config such as passkey"
    )
    overrides: Annotated[list[str], POSITIONAL] = Field(
        [], description="changes to it, like sampling.temperature=0.7"
    )
    dry_run: bool = Field(
        False, description="show prompts, references and token counts, and load no weights"
    )


def main(arguments: list[str]) -> None:
    args = parse_with_overrides("run", RunArguments, arguments)
    plan = load_plan(args.config, args.overrides)
    if args.dry_run:
        print_dry_runs(plan)
        return
    finished = []
    try:
        for planned, result in execute(plan):
            if not plan.sweep_folder and result.metrics["score"] is None:
                _print_samples(planned.config.task, result)
            print_summary(result)
            finished.append((label_of(planned.choices), result))
    except KeyboardInterrupt:
        print("interrupted: finished rows are kept, and the same command resumes", file=sys.stderr)
        raise
    if plan.sweep_folder and finished:
        print()
        rows = [(label, result.metrics) for label, result in finished]
        engines = (result.manifest.config["engine"] for _, result in finished)
        print_table(formatting.score_table("run", rows, any(map(formatting.saves_cache, engines))))
    for _, result in finished:
        if result.metrics["failed"]:
            failed = (x for x in result.folder.predictions() if x["finish_reason"] in FAILURES)
            errors = [sample.get("error", "it was aborted") for sample in failed]
            raise ValueError(f"{len(errors)} samples failed, the first because {errors[0]}")
        require_scores(result)


def parse_with_overrides(command: str, model: type[Arguments], arguments: list[str]) -> Arguments:
    """Shows the override for a flag such as `--temperature 0`, which other commands do take."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, _, value = argument.partition("=")
        key = field_name(flag)
        if not flag.startswith("--") or key in model.model_fields:
            continue
        keys = homes_of(key)
        if key.partition(".")[0] in TOP_KEYS:
            keys = [key]
        if keys:
            value = value or (following if re.fullmatch("[^-=][^=]*", following) else "VALUE")
            raise ValueError(
                f"unknown argument {flag.replace('_', '-')!r}; {command} takes settings as "
                f"key=value, so write {keys[0]}={value}"
            )
    return parse(command, model, arguments)


def require_scores(result: "Result") -> None:
    """Makes the command fail if the scorer did."""
    if result.metrics["scored"] == result.metrics["samples"]:
        return
    for prediction in result.folder.predictions():
        if error := prediction.get("score_error"):
            trust = "" if result.manifest.code == {} else " trust_code=true"
            raise ValueError(
                f"the scorer failed, first on row {prediction['id']!r}: {error}. Every output is "
                f"kept, and `jaxinfer score {result.folder.path}{trust}` scores them again"
            )


def _print_samples(task: "Task", result: "Result") -> None:
    samples = list(islice(result.folder.predictions(), SHOWN_SAMPLES))
    ids = {str(sample["id"]) for sample in samples}
    prompts = describe_rows(task, ids, result.manifest.experiment[INPUT])
    for sample in samples:
        prompt = prompts.get(str(sample["id"]), "")[:1000]
        print(printable(f"> {textwrap.shorten(prompt, 100, placeholder='...')}"))
        print(printable(sample["prediction"]))
        print(f"[{sample['finish_reason']}, {len(sample['token_ids'])} tokens]\n")


def print_summary(result: "Result") -> None:
    metrics = result.metrics
    if metrics["score"] is not None:
        for table in formatting.summary_tables(metrics):
            print_table(table)
    endings = ", ".join(f"{count} {reason}" for reason, count in metrics["finish_reasons"].items())
    endings = "" if metrics["stopped"] is None else f" ({endings})"
    print(printable(f"{metrics['samples']} samples{endings}: see {result.folder.path / REPORT}"))
    sys.stdout.flush()
    for warning in metrics["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
