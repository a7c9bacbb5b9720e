"""The files of an adapter as PEFT saves them, and the base model that they name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.checkpoint.safetensors_files import list_tensors
from jaxinfer.checkpoint.sources import require_floats
from jaxinfer.config import EngineConfig
from jaxinfer.text.tokenizer_files import has_tokenizer
from jaxinfer.utils.errors import brief

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_WHOLE_MODEL_FILES = ("model.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class PeftAdapter:
    """The content of the two files, whether it was read from them or comes from a trainer."""

    config: dict[str, Any]
    tensors: dict[str, np.ndarray]


def read_adapter(files: ModelFiles) -> PeftAdapter:
    config = _read_config(files)
    stored = list_tensors([weights_path(files)])
    for tensor in stored:
        require_floats(tensor)
    return PeftAdapter(config, {tensor.name: tensor.read() for tensor in stored})


def is_adapter(files: ModelFiles) -> bool:
    return (files.folder / CONFIG_FILE).exists()


def weights_path(files: ModelFiles) -> Path:
    """It downloads the file if need be."""
    path = files.folder / WEIGHTS_FILE
    if not path.exists():
        files.fetch([WEIGHTS_FILE])
    if path.is_file():
        return path
    if (files.folder / "adapter_model.bin").exists():
        raise ValueError(
            "adapter_model.bin is pickled and can run code, so it is not read; load it with PEFT "
            "and save it again, which writes safetensors"
        )
    raise ValueError(f"there is no {WEIGHTS_FILE}")


def split_off_adapter(config: EngineConfig) -> tuple[EngineConfig, ModelFiles | None]:
    """If `model` is an adapter, returns the settings for its base model, and the adapter's files.

    Any other model's settings come back as they are.
    """
    files = ModelFiles(config.model, config.revision, config.download_dir)
    if not is_adapter(files):
        return config, None
    values = _read_config(files)
    base = values.get("base_model_name_or_path")
    if any((files.folder / name).exists() for name in _WHOLE_MODEL_FILES):
        raise ValueError(
            f"{files.name} holds both an adapter and a whole model, which may have the adapter "
            "merged in already; move one of them to a folder of its own"
        )
    if not (base and isinstance(base, str)):
        raise ValueError(
            f"{files.name} is a LoRA adapter whose base_model_name_or_path is {brief(base)}; load "
            "its base with enable_lora=True, and pass the adapter as a LoRARequest"
        )
    changes: dict[str, Any] = {
        "model": base,
        "revision": values.get("revision"),
        "enable_lora": True,
    }
    try:
        ModelFiles(base, changes["revision"], config.download_dir)
    except ValueError as error:
        raise ValueError(
            f"{files.name} is a LoRA adapter, and its base is not found: {error}. Correct "
            f"base_model_name_or_path in its {CONFIG_FILE}"
        ) from None
    if not config.tokenizer and has_tokenizer(files.folder):  # It may have a new chat template.
        changes["tokenizer"] = config.model
        changes["tokenizer_revision"] = config.tokenizer_revision or files.revision
    return config.model_copy(update=changes), files


def _read_config(files: ModelFiles) -> dict[str, Any]:
    config = files.read_json(CONFIG_FILE)
    if config is not None:
        return config
    if found := sorted(path.parent for path in files.folder.glob(f"*/{CONFIG_FILE}")):
        raise ValueError(f"there is no {CONFIG_FILE}; name a subfolder, such as '{found[0]}'")
    raise ValueError(f"there is no {CONFIG_FILE}; name a folder that PEFT saved")
