"""`jaxinfer run`."""

import sys
import textwrap
from collections import Counter
from typing import Annotated

import typer

from jaxinfer.cli.terminal import printable
from jaxinfer.experiments.run import run_experiment
from jaxinfer.experiments.run_config import load_run_config

SHOWN_SAMPLES = 8


def run(
    config: Annotated[str, typer.Argument(help="A YAML file, or a shipped config: quickstart.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Changes to it, like sampling.temperature=0.7.")
    ] = None,
) -> None:
    """Run an experiment from a config."""
    settings = load_run_config(config, overrides or ())
    try:
        results = run_experiment(settings)
    except KeyboardInterrupt:
        print(
            printable(f"interrupted: the run in {settings.output_dir} is unfinished"),
            file=sys.stderr,
        )
        raise
    if not results:
        return
    for row, sample in results[:SHOWN_SAMPLES]:
        prompt = row.prompt if isinstance(row.prompt, str) else str(row.prompt[-1].get("content"))
        print(printable(f"> {textwrap.shorten(prompt[:1000], 100, placeholder='...')}"))
        print(printable(sample["prediction"]))
        print(f"[{sample['finish_reason']}, {len(sample['token_ids'])} tokens]\n")

    samples = [sample for _, sample in results]
    endings = Counter(sample["finish_reason"] for sample in samples)
    endings["looping"] = sum(sample["looping"] for sample in samples)
    counts = ", ".join(f"{count} {ending}" for ending, count in endings.items() if count)
    print(printable(f"{len(samples)} samples ({counts}) are in {settings.output_dir}"))
    if failed := [sample for sample in samples if "error" in sample]:
        raise ValueError(f"{len(failed)} samples failed, the first because {failed[0]['error']}")
