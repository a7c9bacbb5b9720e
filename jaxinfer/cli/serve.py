"""`jaxinfer serve`."""

import importlib.util
import os

from jaxinfer.cli.engine_flags import EngineFlags
from jaxinfer.config import EngineConfig
from jaxinfer.server.settings import ServerSettings

FLAGS = EngineFlags("serve", "Serve a model with OpenAI's API.", ServerSettings)
_NEEDED = ("fastapi", "uvicorn", "httptools", "prometheus_client", "jsonschema_rs")


def main(arguments: list[str]) -> None:
    engine, settings = read_flags(arguments)
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        raise ValueError(f"this needs {', '.join(missing)}: pip install 'jaxinfer[serve]'")
    from jaxinfer.server import process

    process.serve(engine, settings)


def read_flags(arguments: list[str]) -> tuple[EngineConfig, ServerSettings]:
    """Flags and the file outrank the environment."""
    engine, values = FLAGS.read(arguments)
    key = os.environ.get("JAXINFER_API_KEY", os.environ.get("VLLM_API_KEY") or None)
    if key is not None and not values.setdefault("api_key", key):
        raise ValueError("JAXINFER_API_KEY is empty; unset it to serve without a key")
    settings = ServerSettings(**values)
    settings.require_distinct_names(engine.model)
    # A random seed stays None here, because the hosts of a cluster must agree on their configs.
    engine.seed = settings.seed
    return engine, settings
