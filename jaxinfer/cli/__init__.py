"""The `jaxinfer` command. Nothing that it imports at the start imports JAX."""

import logging
import os
import sys
from importlib import metadata
from typing import Annotated, NoReturn

import typer

from jaxinfer.cli.bench import bench
from jaxinfer.cli.calibrate import calibrate
from jaxinfer.cli.chat import chat
from jaxinfer.cli.compare import compare
from jaxinfer.cli.convert import convert
from jaxinfer.cli.lm_eval import lm_eval
from jaxinfer.cli.run import run
from jaxinfer.cli.serve import serve
from jaxinfer.cli.terminal import printable
from jaxinfer.cli.verify import verify
from jaxinfer.utils.errors import first_line

__all__ = ["main"]

app = typer.Typer(
    help="An LLM inference engine in JAX whose output can be trusted and repeated.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run)
app.command()(chat)
app.command()(compare)
app.command()(calibrate)
app.command()(convert)
# These read their own arguments, --help included.
_UNPARSED = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
app.command(context_settings=_UNPARSED)(serve)
app.command(context_settings=_UNPARSED)(bench)
app.command(context_settings=_UNPARSED)(verify)
app.command(context_settings=_UNPARSED)(lm_eval)


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version or not context.invoked_subcommand:
        print(metadata.version("jaxinfer") if version else context.get_help())
        raise typer.Exit


def main() -> None:
    _set_up_logging()
    try:
        sys.exit(app(prog_name="jaxinfer", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except (ValueError, OSError) as error:
        if os.environ.get("JAXINFER_TRACEBACK"):
            raise
        _fail(first_line(error), status=1)
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer exports no class for its usage errors
            raise
        _fail(f"{error.format_message()} See jaxinfer --help.", status=2)


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)


def _set_up_logging() -> None:
    logger = logging.getLogger("jaxinfer")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
