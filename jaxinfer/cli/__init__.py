"""The `jaxinfer` command. Nothing that it imports at the start imports JAX."""

import logging
import os
import sys

import typer

from jaxinfer.cli.chat import chat
from jaxinfer.cli.convert import convert
from jaxinfer.cli.run import run
from jaxinfer.cli.terminal import printable
from jaxinfer.validation import first_line

__all__ = ["main"]

app = typer.Typer(
    help="An LLM inference engine in JAX whose output can be trusted and repeated.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run)
app.command()(chat)
app.command()(convert)


def main() -> None:
    _set_up_logging()
    try:
        app(prog_name="jaxinfer")
    except (ValueError, OSError) as error:
        if os.environ.get("JAXINFER_TRACEBACK"):
            raise
        print(f"error: {printable(first_line(error))}", file=sys.stderr)
        sys.exit(1)


def _set_up_logging() -> None:
    # transformers would advise installing torch, which the engine does not use.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    logger = logging.getLogger("jaxinfer")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
