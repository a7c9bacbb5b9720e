"""Hashes of the files that an engine's settings name: models, tokenizer, template and code."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.config import EngineConfig
from jaxinfer.experiments.adapters import base_and_adapter
from jaxinfer.experiments.hashes import content_hash, hash_of, sampled_hash
from jaxinfer.experiments.hook_source import hook_hash
from jaxinfer.scoring.user_code import CodeName, is_code, source_hashes
from jaxinfer.utils.file_stamps import FileStamp
from jaxinfer.utils.text_files import is_template_text, read_text

# These are keys of a manifest's `experiment`. Older manifests lack MODEL_CONTENT.
MODEL_SAMPLE = "the model or a file of it"
MODEL_CONTENT = "the content of the model or a file of it"
PER_HEAD_FILE = "the per-head file"
PATTERN_SOURCE = "the pattern's source file"
FAMILY_SOURCE = "the family's source"
HOOK_SOURCE = "the layer hook's source"
COMPRESSION_SOURCE = "the source of kv_compression's method"
ADAPTER = "the adapter"

_MODEL_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".txt", ".ocdbt")


def model_hashes(engine: EngineConfig) -> dict[str, str]:
    """A hub model is known by its commit, and a folder by its files, wherever they are."""
    base, adapter = base_and_adapter(engine)
    models = _models(base, adapter)
    # The model's hashes cover an adapter too. Its own comes first, so that a refusal names it.
    hashes = {ADAPTER: _hash_contents([adapter], None)} if adapter else {}
    hashes |= {
        MODEL_SAMPLE: _hash_samples(models, engine.chat_template),
        MODEL_CONTENT: _hash_contents(models, engine.chat_template),
    }
    # This imports the hook, so it comes before the family's hash, which covers loaded modules.
    if engine.layer_hook:
        hashes[HOOK_SOURCE] = hook_hash(engine.layer_hook)
    if engine.kv_compression and is_code(engine.kv_compression.method):
        hashes[COMPRESSION_SOURCE] = hook_hash(engine.kv_compression.method)
    if engine.family:
        hashes[FAMILY_SOURCE] = hash_of(
            [CodeName.parse(engine.family).attribute, source_hashes([engine.family])]
        )
    if sparse := engine.sparse_attention:
        if sparse.config:
            hashes[PER_HEAD_FILE] = hash_of(read_text(Path(sparse.config).expanduser()))
        if source := sparse.custom_pattern_hash():
            hashes[PATTERN_SOURCE] = source
    return hashes


def file_stamps(engine: EngineConfig) -> dict[Path, FileStamp]:
    """Returns a stamp for each local file that loading the model reads."""
    paths = [path for model in _models(*base_and_adapter(engine)) for path in _local_files(model)]
    named = (engine.chat_template, engine.sparse_attention and engine.sparse_attention.config)
    paths += [Path(name).expanduser() for name in named if name and not is_template_text(name)]
    return {path: FileStamp.of(path) for path in paths if path.is_file()}


def _models(engine: EngineConfig, adapter: ModelFiles | None) -> list[ModelFiles]:
    names = [(engine.model, engine.revision), (engine.own_tokenizer, engine.tokenizer_revision)]
    if draft := engine.speculative_config:
        names.append((draft.model, draft.revision))
    names.append((engine.generation_config_folder, None))
    models = [ModelFiles(name, revision, engine.download_dir) for name, revision in names if name]
    return [*models, adapter] if adapter else models


def _local_files(model: ModelFiles) -> list[Path]:
    """Other subfolders are left out, since they often hold training checkpoints or runs."""
    if model.revision:
        return []
    folder = model.folder
    paths = {path for path in folder.iterdir() if path.suffix in _MODEL_SUFFIXES}
    paths |= {*folder.glob("weights/**/*"), *folder.glob("additional_chat_templates/*")}
    index = model.read_json("model.safetensors.index.json") or {}
    paths |= {folder / name for name in index.get("weight_map", {}).values()}
    return sorted(path for path in paths if path.is_file())


def _hash_contents(models: list[ModelFiles], template: str | None) -> str:
    parts: list[object] = []
    with ThreadPoolExecutor() as threads:
        for model in models:
            paths = _local_files(model)
            hashes = threads.map(content_hash, paths)
            named = [(path.name, digest) for path, digest in zip(paths, hashes, strict=True)]
            parts.append(model.revision or named)
    if template:
        is_text = is_template_text(template)
        parts.append(template if is_text else read_text(Path(template).expanduser()))
    return hash_of(parts)


def _hash_samples(models: list[ModelFiles], template: str | None) -> str:
    """Older run folders hold only this hash, so its recipe must not change."""
    parts: list[str | None] = []
    for model in models:
        if model.revision:
            parts.append(model.revision)
        else:
            paths = [*model.folder.iterdir(), *model.folder.glob("weights/*/manifest.ocdbt")]
            parts += [
                sampled_hash(path) for path in sorted(paths) if path.suffix in _MODEL_SUFFIXES
            ]
    if template:
        parts.append(template if is_template_text(template) else sampled_hash(Path(template)))
    return hash_of(parts)
