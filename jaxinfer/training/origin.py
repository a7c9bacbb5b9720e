"""What saving needs to know of the checkpoint that a policy was loaded from."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.converted import format_version
from jaxinfer.checkpoint.hf_config import text_model_of
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.model.family import Family
from jaxinfer.text.tokenizer_files import has_tokenizer
from jaxinfer.training.transformers_names import adapter_prefix

# The files of the tokenizer, of the other towers' processors, and of the generation config.
_COPIED = (
    "*token*.json", "tokenizer.model", "vocab.json", "merges.txt", "tekken.json", "*.jinja",
    "chat_template.json", "*processor_config.json", "generation_config.json",
)  # fmt: skip


@dataclass(frozen=True)
class Origin:
    """It is all read at loading, since a long run may delete the checkpoint that it resumed from.

    It is a static part of the NNX module, so `digest` stands for the large fields in comparisons.
    """

    model: str  # A hub name or an absolute path.
    revision: str | None
    is_quantized: bool
    adapter_prefix: str = field(repr=False)
    digest: str = field(repr=False)
    family: Family = field(compare=False, repr=False)
    config: dict[str, Any] = field(compare=False, repr=False)  # What a save writes.
    # The shape of each stored tensor. It is empty unless they are in transformers' format.
    stored_shapes: dict[str, tuple[int, ...]] = field(compare=False, repr=False)
    # The tokenizer's files and the generation config.
    small_files: dict[str, bytes] = field(compare=False, repr=False)


def read_origin(
    checkpoint: Checkpoint, has_overrides: bool, is_lora: bool, adapter_files: ModelFiles | None
) -> Origin:
    files = checkpoint.files
    stored_config = files.read_json("config.json") or {}
    stored_shapes = {}
    config = checkpoint.hf_config | {"architectures": [checkpoint.family.architecture]}
    if not (checkpoint.is_dummy or format_version(files)):
        stored_shapes = {tensor.name: tensor.shape for tensor in checkpoint.tensors()}
        if text_model_of(stored_config):  # The other towers are saved too.
            text_config = (
                checkpoint.hf_config if has_overrides else stored_config.get("text_config")
            )
            config = stored_config | {"text_config": text_config}

    small_files = {}
    if not is_lora:
        small_files = _read_small_files(files.folder)
    elif adapter_files and has_tokenizer(adapter_files.folder):  # It may differ from the base's.
        small_files = _read_small_files(adapter_files.folder)
    digest = hashlib.sha256(repr((config, stored_shapes, list(small_files))).encode())
    for content in small_files.values():
        digest.update(content)
    return Origin(
        model=files.name if files.revision else str(files.folder.resolve()),
        revision=files.revision,
        is_quantized=checkpoint.quantization is not None,
        adapter_prefix=adapter_prefix(checkpoint.family, stored_config),
        digest=digest.hexdigest(),
        family=checkpoint.family,
        config=config,
        stored_shapes=stored_shapes,
        small_files=small_files,
    )


def _read_small_files(folder: Path) -> dict[str, bytes]:
    paths = sorted(path for pattern in _COPIED for path in folder.glob(pattern))
    return {path.name: path.read_bytes() for path in paths}
