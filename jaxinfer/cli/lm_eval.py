"""`jaxinfer lm-eval`."""

import importlib.util
import sys

import typer


def lm_eval(context: typer.Context) -> None:
    """Run lm-evaluation-harness on this engine, with the harness's own arguments."""
    if not importlib.util.find_spec("lm_eval"):
        raise ValueError("this needs lm-evaluation-harness: pip install 'jaxinfer[eval]'")
    from lm_eval.__main__ import cli_evaluate

    import jaxinfer.experiments.harness  # noqa: F401

    arguments = list(context.args)
    names_a_model = any(argument.split("=")[0] in ("--model", "-M") for argument in arguments)
    if arguments and arguments[0] not in ("ls", "validate", "-h", "--help") and not names_a_model:
        arguments += ["--model", "jaxinfer"]
    sys.argv = ["jaxinfer lm-eval", *arguments]  # it reads them nowhere else
    cli_evaluate()
