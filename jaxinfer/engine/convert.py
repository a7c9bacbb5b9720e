"""Writing a model as an Orbax checkpoint, or rounded as a compressed-tensors one."""

from pathlib import Path

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.converted import write_own_layout, write_transformers_layout
from jaxinfer.checkpoint.new_folder import drafting, require_free
from jaxinfer.checkpoint.safetensors_files import write_tensors
from jaxinfer.config import EngineConfig
from jaxinfer.runner.devices import configure_jax


def convert(config: EngineConfig, folder: Path, group_size: int | None = None) -> None:
    require_free(folder)
    configure_jax(config.gpu_memory_utilization)
    checkpoint = Checkpoint(config, group_size=group_size)
    files = checkpoint.files
    settings = checkpoint.settings
    sources = checkpoint.sources()
    if checkpoint.rounding:  # transformers needs the whole config, with any vision tower's
        stored = files.read_json("config.json") or {}
        settings = stored | {"quantization_config": checkpoint.rounding}
    with drafting(folder, files, settings, sources.spec.dtype) as draft:
        if checkpoint.rounding:
            write_tensors(checkpoint.tensors(), sources.spec.dtype, draft)
        elif checkpoint.quantization:
            write_transformers_layout(files, checkpoint.tensors(), draft)
        else:
            write_own_layout(files, sources, draft)
