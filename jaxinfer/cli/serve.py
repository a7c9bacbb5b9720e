"""`jaxinfer serve`."""

import importlib.util

import typer

from jaxinfer.cli.serve_flags import read_flags

_NEEDED = ("fastapi", "uvicorn", "prometheus_client", "jsonschema_rs")


def serve(context: typer.Context) -> None:
    """Serve a model with OpenAI's API."""
    engine, settings = read_flags(context.args)
    if not all(map(importlib.util.find_spec, _NEEDED)):
        raise ValueError("this needs FastAPI and uvicorn: pip install 'jaxinfer[serve]'")
    from jaxinfer.server import process

    process.serve(engine, settings)
