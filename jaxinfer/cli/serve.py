"""`jaxinfer serve`."""

import importlib.util
import os

import typer

from jaxinfer.cli.flags import Flags
from jaxinfer.config import EngineConfig
from jaxinfer.server.settings import ServerSettings

_NEEDED = ("fastapi", "uvicorn", "httptools", "prometheus_client", "jsonschema_rs")


def serve(context: typer.Context) -> None:
    """Serve a model with OpenAI's API."""
    engine, settings = read_flags(context.args)
    if not all(map(importlib.util.find_spec, _NEEDED)):
        raise ValueError("this needs FastAPI and uvicorn: pip install 'jaxinfer[serve]'")
    from jaxinfer.server import process

    process.serve(engine, settings)


def read_flags(arguments: list[str]) -> tuple[EngineConfig, ServerSettings]:
    """Flags and the file outrank the environment."""
    engine, own = Flags("serve", serve.__doc__ or "", ServerSettings).read(arguments)
    key = os.environ.get("JAXINFER_API_KEY", os.environ.get("VLLM_API_KEY") or None)
    if key is not None and not own.setdefault("api_key", key):
        raise ValueError("JAXINFER_API_KEY is empty; unset it to serve without a key")
    settings = ServerSettings(**own)
    # A random seed stays None here, because the hosts of a cluster must agree on their configs.
    engine.seed = settings.seed
    return engine, settings
