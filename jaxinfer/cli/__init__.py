"""The `jaxinfer` command. Each subcommand is a module whose `main` takes its arguments.

A subcommand imports JAX only once its arguments are checked, so help and errors come at once.
"""

import importlib
import logging
import os
import sys
from importlib import metadata

from jaxinfer.cli.terminal import printable
from jaxinfer.utils.errors import brief, first_line, suggest

__all__ = ["main"]

COMMANDS = {
    "run": "Run or resume an experiment from a config.",
    "score": "Score a finished run again, without a model.",
    "chat": "Talk to a model in the terminal.",
    "serve": "Serve a model with OpenAI's API.",
    "bench": "Measure throughput and latency, beside the machine's limits.",
    "verify": "Check a model or a run's config against a reference.",
    "compare": "Show how runs differ.",
    "calibrate": "Search each head's sparse pattern and budget.",
    "convert": "Write a model as an Orbax checkpoint, or as a quantized one.",
    "lm-eval": "Run lm-evaluation-harness on this engine.",
}
_HELP = """\
Usage: jaxinfer [--version] COMMAND [--help] ...

An LLM inference engine in JAX whose output can be trusted and repeated.

Commands:"""


def main() -> None:
    _set_up_logging()
    try:
        sys.exit(_dispatch(*sys.argv[1:]) or 0)
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError) as error:
        if os.environ.get("JAXINFER_TRACEBACK"):
            raise
        print(f"error: {printable(first_line(error))}", file=sys.stderr)
        sys.exit(1)


def _dispatch(command: str = "--help", *arguments: str) -> int | None:
    """Imports only the command that runs, so that `serve`, say, loads nothing of experiments."""
    if command in COMMANDS:
        module = importlib.import_module(f"jaxinfer.cli.{command.replace('-', '_')}")
        return module.main(list(arguments))
    if command == "--version":
        print(metadata.version("jaxinfer"))
    elif command in ("-h", "--help"):
        print(_HELP)
        for name, summary in COMMANDS.items():
            print(f"  {name:11}{summary}")
    else:
        raise ValueError(f"unknown command {brief(command)}; {suggest(command, COMMANDS)}")
    return None


def _set_up_logging() -> None:
    logger = logging.getLogger("jaxinfer")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
