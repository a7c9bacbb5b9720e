"""`jaxinfer lm-eval`."""

import importlib.util
import sys
from itertools import pairwise
from pathlib import Path

import typer

from jaxinfer.experiments.yaml_text import MAX_BYTES, parse_yaml
from jaxinfer.utils.text_files import read_text


def lm_eval(context: typer.Context) -> None:
    """Run lm-evaluation-harness on this engine, with the harness's own arguments."""
    if not importlib.util.find_spec("lm_eval"):
        raise ValueError("this needs lm-evaluation-harness: pip install 'jaxinfer[eval]'")
    from lm_eval.__main__ import cli_evaluate

    import jaxinfer.experiments.harness  # noqa: F401

    arguments = list(context.args)
    if (
        arguments
        and arguments[0] not in ("ls", "validate", "-h", "--help")
        and not _names_a_model(arguments)
    ):
        arguments += ["--model", "jaxinfer"]
    sys.argv = ["jaxinfer lm-eval", *arguments]  # it reads them nowhere else
    cli_evaluate()


def _names_a_model(arguments: list[str]) -> bool:
    """By a flag, or in the harness's config file, which a flag of ours would outrank."""
    words = [word for argument in arguments for word in argument.split("=", 1)]
    files = [Path(name) for flag, name in pairwise(words) if flag in ("--config", "-C")]
    configs = [parse_yaml(read_text(file, MAX_BYTES), str(file)) for file in files]
    in_a_file = any(isinstance(config, dict) and "model" in config for config in configs)
    return in_a_file or "--model" in words or "-M" in words
