"""Writing a model as an Orbax checkpoint, or rounded as a compressed-tensors one."""

from pathlib import Path

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.converted import write_native_layout, write_transformers_layout
from jaxinfer.checkpoint.new_folder import require_empty_folder, staging_folder
from jaxinfer.checkpoint.quantized.round_to_nearest import require_plain_matrices
from jaxinfer.checkpoint.safetensors_files import list_tensors, write_tensors
from jaxinfer.checkpoint.transformers_layout import stored_uses
from jaxinfer.config import EngineConfig
from jaxinfer.runner.devices import configure_jax


def convert(config: EngineConfig, folder: Path, group_size: int | None = None) -> None:
    require_empty_folder(folder)
    configure_jax(config.gpu_memory_utilization)
    checkpoint = Checkpoint(config, group_size=group_size)
    files = checkpoint.files
    settings = checkpoint.hf_config
    sources = checkpoint.sources()
    if checkpoint.rounding:  # transformers needs the whole config, with any vision tower's
        stored = files.read_json("config.json") or {}
        settings = stored | {"quantization_config": checkpoint.rounding}
    with staging_folder(folder, files, settings, sources.spec.dtype) as staging:
        if checkpoint.rounding:
            _write_rounded(checkpoint, staging)
        elif checkpoint.quantization:
            write_transformers_layout(files, checkpoint.tensors(), staging)
        else:
            write_native_layout(files, sources, staging)


def _write_rounded(checkpoint: Checkpoint, folder: Path) -> None:
    spec = checkpoint.spec
    originals = list_tensors(checkpoint.files.weight_files())
    require_plain_matrices(originals, spec, checkpoint.family)
    uses = stored_uses(originals, spec, checkpoint.family)
    dtypes = {name: weight.dtype for name, (weight, _) in uses.items()}
    write_tensors(checkpoint.tensors(), lambda name: dtypes.get(name) or spec.dtype, folder)
