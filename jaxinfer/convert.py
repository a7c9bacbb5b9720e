"""Writing a model as an Orbax checkpoint."""

from pathlib import Path

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.converted import require_free, write_converted
from jaxinfer.config import EngineConfig
from jaxinfer.runner.devices import configure_jax


def convert(config: EngineConfig, folder: Path) -> None:
    require_free(folder)
    configure_jax(config.gpu_memory_utilization)
    checkpoint = Checkpoint(config)
    write_converted(checkpoint.files, checkpoint.settings, checkpoint.sources(), folder)
