"""The settings that name files. In a config file, their paths are relative to that file."""

from pathlib import Path
from typing import Any

from jaxinfer.utils.text_files import is_template_text

HUB_DATA_PREFIX = "hf://"
# Any other value of `generation_config` is a folder.
GENERATION_CONFIG_NAMES = ("auto", "vllm")
_FILES = (
    "task.input",
    "task.few_shot.input",
    "task.haystack",
    "engine.download_dir",
    "engine.sparse_attention.config",
    "engine.chat_template",
)
_FOLDERS_OR_HUB_NAMES = (
    "engine.model",
    "engine.tokenizer",
    "engine.generation_config",
    "engine.speculative_config.model",
)
PATH_KEYS = _FILES + _FOLDERS_OR_HUB_NAMES


def is_hub_data(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(HUB_DATA_PREFIX)


def with_absolute_paths(dotted: str, value: Any, folder: Path) -> Any:
    """Returns the value of a dotted key, with the paths in it resolved against `folder`."""
    if isinstance(value, dict):
        return {
            key: with_absolute_paths(f"{dotted}.{key}".lstrip("."), item, folder)
            for key, item in value.items()
        }
    if dotted not in PATH_KEYS or not isinstance(value, str) or not value or is_hub_data(value):
        return value
    if dotted == "engine.chat_template" and is_template_text(value):
        return value
    if dotted == "engine.generation_config" and value in GENERATION_CONFIG_NAMES:
        return value
    path = folder / Path(value).expanduser()
    if dotted in _FOLDERS_OR_HUB_NAMES and not (value.startswith(".") or path.exists()):
        return value
    return str(path)
