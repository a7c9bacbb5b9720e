"""Changing a config's values by dotted key, as overrides, `extends` and sweeps all do."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.config.sparse import PATTERNS
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.experiments.tasks import TASKS
from jaxinfer.experiments.yaml_text import parse_yaml
from jaxinfer.utils.errors import brief
from jaxinfer.utils.text_files import is_template_text

Values = dict[str, Any]

_PATHS = ("task.input", "task.haystack", "engine.sparse_attention.config")
# These may be a path, or else a hub name or a template.
_MAYBE_PATHS = (
    "engine.model",
    "engine.tokenizer",
    "engine.chat_template",
    "engine.speculative_config.model",
)
# Overrides of these are taken as typed, so that output_dir=2025 is a folder's name.
_AS_TYPED = ("output_dir", "engine.revision", *_PATHS, *_MAYBE_PATHS)
# So are these, but for \n, unless they have this form of YAML.
_QUOTED = r"""(?s)".*"|'.*'"""
_TEXT_UNLESS = {
    "task.prompt_template": _QUOTED,
    "task.answer_prefix": _QUOTED,
    "sampling.stop": rf"{_QUOTED}|\[.*\]",
}
_WORDING = {"prompt_template", "answer_prefix"}
_REPLACES = {"input": "prompts", "prompts": "input"}
_SECTION_KEYS = {
    "sampling": set(SamplingParams.model_fields),
    "engine": set(EngineConfig.model_fields),
    "task": {key for task in TASKS.values() for key in task.model_fields},
}


def parse_override(override: str) -> tuple[str, Any]:
    dotted, equals, text = override.partition("=")
    if not equals or not all(dotted.split(".")):
        raise ValueError(f"{brief(override)} is not key=value; write it like sampling.seed=1")
    if dotted in _AS_TYPED and text != "null":
        return dotted, text
    if dotted in _TEXT_UNLESS and not re.fullmatch(f"{_TEXT_UNLESS[dotted]}|null", text):
        return dotted, text.replace("\\n", "\n")
    value = parse_yaml(text, dotted)
    if value is None and text not in ("null", "~"):
        raise ValueError(f"{dotted}: {text!r} is not a value; write null to unset it")
    return dotted, value


def value_at(values: Any, dotted: str) -> Any:
    """Gives ... for a key that is not there."""
    for key in dotted.split("."):
        values = values.get(key, ...) if isinstance(values, dict) else ...
    return values


def nested(dotted: str, value: Any) -> Values:
    key, _, rest = dotted.partition(".")
    return {key: nested(rest, value) if rest else value}


def set_key(values: Values, dotted: str, value: Any) -> None:
    *parents, key = dotted.split(".")
    _refuse_misplaced(parents, key)
    for parent in parents:
        if values.get(parent) is None:
            values[parent] = {}
        values = values[parent]
        if not isinstance(values, dict):
            raise ValueError(f"cannot set {dotted}: {parent} has no keys")
    if parents:
        _make_way(parents[-1], values, {key: value})
    values[key] = value
    if _unsets(".".join(parents), key, value):
        del values[key]


def merged(base: Values, changes: Values) -> Values:
    """Mappings merge key by key. Anything else, lists included, replaces what was there."""
    result = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(result.get(key), dict):
            inherited = dict(result[key])
            _make_way(key, inherited, value)
            value = merged(inherited, value)
            value = {name: x for name, x in value.items() if not _unsets(key, name, x)}
        result[key] = value
    return result


def flattened(values: Values, prefix: str = "") -> Values:
    flat: Values = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def anchored(dotted: str, value: Any, folder: Path) -> Any:
    """With the paths in it made absolute."""
    if isinstance(value, dict):
        return {k: anchored(f"{dotted}.{k}".lstrip("."), v, folder) for k, v in value.items()}
    key = dotted.removeprefix("sweep.")
    if isinstance(value, list) and key != dotted:
        return [anchored(key, item, folder) for item in value]
    if not isinstance(value, str) or not value or key not in _PATHS + _MAYBE_PATHS:
        return value
    if key == "engine.chat_template" and is_template_text(value):
        return value
    path = folder / Path(value).expanduser()
    is_path = key in (*_PATHS, "engine.chat_template") or value.startswith(".") or path.exists()
    return str(path) if is_path else value


def _unsets(section: str, key: str, value: Any) -> bool:
    """Null brings a key's default back. Only for the engine's seed does it mean something else."""
    is_known = key in _SECTION_KEYS.get(section, ())
    return value is None and is_known and (section, key) != ("engine", "seed")


def _make_way(name: str, section: Values, changes: Values) -> None:
    """Drops the keys that cannot stand beside the new ones."""
    if name == "task":
        _make_way_in_task(section, changes)
    elif name == "sparse_attention" and (changes.get("pattern") or changes.get("config")):
        others = (keys for pattern, keys in PATTERNS.items() if pattern != changes.get("pattern"))
        for key in chain(("pattern", "config"), *others):
            section.pop(key, None)


def _make_way_in_task(task: Values, changes: Values) -> None:
    name = changes.get("name")
    if isinstance(name, str) and name in TASKS and name != task.get("name"):
        kept = TASKS[name].model_fields.keys() - _WORDING
        for key in (task.keys() & _SECTION_KEYS["task"]) - kept:
            del task[key]
    for key, other in _REPLACES.items():
        if changes.get(key) is not None:
            task.pop(other, None)


def _refuse_misplaced(parents: list[str], key: str) -> None:
    home = _SECTION_KEYS.get(parents[0]) if parents else set(RunConfig.model_fields)
    if len(parents) < 2 and home and key not in home:
        for section, keys in _SECTION_KEYS.items():
            if key in keys:
                dotted = ".".join([*parents, key])
                raise ValueError(f"unknown key {dotted!r}; did you mean '{section}.{key}'?")
