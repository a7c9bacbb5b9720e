"""Reading and editing the quantized checkpoints in tests/data."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.safetensors_files import list_tensors
from jaxinfer.config import EngineConfig
from tests.support.models import edit_json

DATA = Path(__file__).parent.parent / "data" / "quantised"


def edit_tensors(folder, changes):
    """Each change is a function of the old tensor, or None to remove it."""
    # safetensors' own reader for NumPy does not know float8.
    tensors = {
        tensor.name: tensor.read() for tensor in list_tensors([folder / "model.safetensors"])
    }
    for name, change in changes.items():
        old = tensors.pop(name, None)
        if change:
            tensors[name] = np.ascontiguousarray(change(old))
    save_file(tensors, folder / "model.safetensors")


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)


def matrices(folder):
    sources = Checkpoint(EngineConfig(model=folder)).sources().quantized.values()
    return {m.name: m for source in sources for expert in source.experts for m in expert}
