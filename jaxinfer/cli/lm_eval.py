"""`jaxinfer lm-eval`."""

import importlib.util
import sys
from itertools import pairwise
from pathlib import Path

from jaxinfer.utils.yaml_text import read_yaml

_COMMANDS_WITHOUT_A_MODEL = ("ls", "validate", "-h", "--help")


def main(arguments: list[str]) -> None:
    """Hands the arguments to lm-evaluation-harness, with this engine as the default model."""
    if not importlib.util.find_spec("lm_eval"):
        raise ValueError("this needs lm-evaluation-harness: pip install 'jaxinfer[eval]'")
    from lm_eval.__main__ import cli_evaluate

    import jaxinfer.experiments.harness  # noqa: F401  (registers the model)

    needs_model = arguments and arguments[0] not in _COMMANDS_WITHOUT_A_MODEL
    if needs_model and not _names_a_model(arguments):
        arguments = [*arguments, "--model", "jaxinfer"]
    sys.argv = ["jaxinfer lm-eval", *arguments]  # The harness reads its arguments only from here.
    cli_evaluate()


def _names_a_model(arguments: list[str]) -> bool:
    """Looks in the harness's config file too, since an added flag would outrank that file."""
    words = [word for argument in arguments for word in argument.split("=", 1)]
    files = [Path(name) for flag, name in pairwise(words) if flag in ("--config", "-C")]
    configs = [read_yaml(file) for file in files]
    in_a_file = any(isinstance(config, dict) and "model" in config for config in configs)
    return in_a_file or "--model" in words or "-M" in words
