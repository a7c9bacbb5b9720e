"""The record of what was run, and on what. It decides whether two runs are one experiment."""

import hashlib
import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from jaxinfer.experiments.config_keys import value_at
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.model_files import ModelFiles
from jaxinfer.sparse_config import SparseAttention
from jaxinfer.text_files import is_template_text, read_text

FORMAT_VERSION = 1
PACKAGES = ("jaxinfer", "jax", "jaxlib", "flax", "numpy", "transformers", "tokenizers")
MODEL_FILES = "the model or a file of it"
MAX_ROWS = 5_000_000
# Of a larger file, only its size and this many bytes, evenly spread, go into its fingerprint.
FINGERPRINT_BYTES, FINGERPRINT_BLOCK = 4 << 20, 4 << 10
_MODEL_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".txt", ".ocdbt")

# The settings that differ from their defaults, by dotted key, and hashes of the files they name.
Experiment = dict[str, Any]


class Manifest(BaseModel, extra="allow"):
    format_version: int = FORMAT_VERSION
    config: dict[str, Any]  # with what the model and the devices decided filled in
    experiment: Experiment
    model_revision: str | None
    prompts_hash: str
    samples: int
    token_caps: list[int | None]
    versions: dict[str, str | None]
    devices: list[str]
    attention_backend: str
    # The versions, devices and back ends that made some of the rows, where they were others.
    other_environments: list[dict[str, Any]] = []

    @property
    def environment(self) -> dict[str, Any]:
        return self.model_dump(include={"versions", "devices", "attention_backend"})

    def setting(self, dotted: str) -> Any:
        return value_at(self.config, dotted)

    def first_difference(self, experiment: Experiment) -> str | None:
        """Spelling out a value that was in effect anyway makes no difference."""
        for key in experiment | self.experiment:
            if experiment.get(key, "default") not in (
                self.experiment.get(key, ...),
                self.setting(key),
            ):
                return key
        return None

    def note_environment(self, other: "Manifest") -> None:
        for environment in (other.environment, *other.other_environments):
            if environment not in (self.environment, *self.other_environments):
                self.other_environments.append(environment)

    def changes_in(self, other: "Manifest") -> list[str]:
        return [key for key, value in self.environment.items() if other.environment[key] != value]


def identify(config: RunConfig) -> Experiment:
    """Reads the whole input, and so finds whatever is wrong with it before a model loads."""
    input_hash = _check_and_hash_input(config)
    # Files count by their content, wherever they are.
    left_out = {
        "engine": {
            "distributed",
            "model",
            "revision",
            "tokenizer",
            "chat_template",
            "sparse_attention",
            "speculative_config",
        },
        "task": {"prompts", "input", "haystack"},
    }
    choices: Experiment = {}
    for name in ("engine", "sampling", "task"):
        if section := getattr(config, name):
            given = section.model_dump(
                mode="json", exclude_defaults=True, exclude=left_out.get(name)
            )
            choices |= {f"{name}.{key}": value for key, value in given.items()}
    if speculation := config.engine.speculative_config:
        given = speculation.model_dump(exclude_none=True, exclude={"model", "revision"})
        choices |= {f"engine.speculative_config.{key}": value for key, value in given.items()}
    return (
        choices
        | _sparse_choices(config.engine.sparse_attention)
        | {
            "the use of generation_config.json": config.samples_as_the_model_recommends,
            "the input": input_hash,
            MODEL_FILES: _fingerprint(config),
        }
    )


def package_versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}


def hash_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def add_hashes(first: str, second: str) -> str:
    """A sum, so that the hashes of a run's parts add up to that of the whole."""
    return f"{(int(first, 16) + int(second, 16)) % 2**256:064x}"


def _sparse_choices(sparse: SparseAttention | None) -> Experiment:
    if not sparse:
        return {}
    given = sparse.model_dump(mode="json", exclude_defaults=True, exclude={"config"})
    choices = {f"engine.sparse_attention.{key}": value for key, value in given.items()}
    if sparse.config:
        choices["the per-head file"] = hash_of(read_text(Path(sparse.config).expanduser()))
    if source := sparse.own_pattern_hash():
        choices["the pattern's source file"] = source
    return choices


def _check_and_hash_input(config: RunConfig) -> str:
    config.task.require_rows()
    digest, seen = hashlib.sha256(), set()
    asked = len(getattr(config.task, "lengths", ())) * (getattr(config.task, "samples", 0) or 0)
    for row in config.task.read():
        if str(row.id) in seen:
            raise ValueError(
                f"{row.where}: the id {row.id!r:.60} is used twice (a row without one gets its "
                "number, from 0)"
            )
        seen.add(str(row.id))
        if max(asked, len(seen)) > MAX_ROWS:
            raise ValueError(f"the task has more rows than the limit of {MAX_ROWS:,}")
        digest.update(hash_of([row.id, row.content, row.ground_truth, row.labels]).encode())
    return digest.hexdigest()


def _fingerprint(config: RunConfig) -> str:
    """A hub name has its commit. A folder's files could have been overwritten."""
    engine, parts = config.engine, list[Any]()
    models: list[Any] = [(engine.model, engine.revision), (engine.tokenizer, None)]
    if draft := engine.speculative_config:
        models.append((draft.model, draft.revision))
    for name, revision in models:
        if name and (files := ModelFiles(name, revision)).revision:
            parts.append(files.revision)
        elif name:
            paths = [*files.folder.iterdir(), *files.folder.glob("weights/*/manifest.ocdbt")]
            parts += [_sample(path) for path in sorted(paths) if path.suffix in _MODEL_SUFFIXES]
    if template := engine.chat_template:
        parts.append(template if is_template_text(template) else _sample(Path(template)))
    return hash_of(parts)


def _sample(path: Path) -> str | None:
    if not path.is_file():
        return None
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        stride = FINGERPRINT_BLOCK * max(1, size // FINGERPRINT_BYTES)
        for start in range(0, size, stride):
            file.seek(start)
            digest.update(file.read(FINGERPRINT_BLOCK))
    return digest.hexdigest()
