"""The user's code in a config: where it is, and whether it may be imported."""

from collections.abc import Container, Sequence
from pathlib import Path

from jaxinfer.experiments.config_keys import set_key
from jaxinfer.experiments.manifest import Manifest
from jaxinfer.scoring.user_code import is_code, located
from jaxinfer.tasks import CODE_KEYS
from jaxinfer.utils.dotted_keys import Values, value_at
from jaxinfer.utils.errors import brief

_ENGINE_CODE_KEYS = ("engine.family", "engine.layer_hook", "engine.kv_compression.method")
_IMPORTING_KEYS = (
    *_ENGINE_CODE_KEYS,
    "engine.sparse_attention.pattern",
    *(f"task.{key}" for key in CODE_KEYS),
)


def locate_code(values: Values, folders: Sequence[Path]) -> None:
    """Adds its folder to each `module:name`, so that a manifest finds it again."""
    for key in CODE_KEYS:
        if is_code(name := value_at(values, f"task.{key}")):
            values["task"][key] = located(name, folders)
    for key in _ENGINE_CODE_KEYS:
        if is_code(name := value_at(values, key)):
            set_key(values, key, located(name, folders))


def take_trust_code(values: Values) -> bool:
    trust_code = values.pop("trust_code", None)
    if not isinstance(trust_code, bool | None):
        raise ValueError(f"trust_code should be true or false, not {brief(trust_code)}")
    return bool(trust_code)


def refuse_imports(values: Values, manifest: Manifest, typed: Container[str]) -> None:
    """People pass run folders round as results, and do not read a manifest as they would code.

    This comes before validation, which imports a task. The keys in `typed` are the user's own.
    """
    for key in _IMPORTING_KEYS:
        name = value_at(values, key)
        if is_code(name) and name == manifest.setting(key) and key not in typed:
            raise ValueError(
                f"the manifest's {key} would import and run {brief(name)}; if you trust that "
                "code, add trust_code=true to the command, or `trust_code: true` to a config "
                "that extends the manifest"
            )
