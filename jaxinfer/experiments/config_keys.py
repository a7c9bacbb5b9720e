"""Changing a run's config before it is validated, as `extends`, sweeps and overrides all do."""

from typing import Any

from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.config.merging import engine_conflicts, merged
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.experiments.tasks import TASKS
from jaxinfer.utils.dotted_keys import Values

_SECTION_KEYS = {
    "sampling": set(SamplingParams.model_fields),
    "engine": set(EngineConfig.model_fields),
    "task": {key for task in TASKS.values() for key in task.model_fields},
}
_WORDING_KEYS = {"prompt_template", "answer_prefix"}


def merged_config(base: Values, changes: Values) -> Values:
    """Lays one config over another."""
    config = merged(base, changes, _conflicts)
    for name in _SECTION_KEYS:
        if isinstance(base.get(name), dict) and isinstance(changes.get(name), dict):
            config[name] = {
                key: value
                for key, value in config[name].items()
                if not _restores_default(name, key, value)
            }
    return config


def set_key(config: Values, dotted: str, value: Any) -> None:
    """Replaces the value of one dotted key, in place."""
    *parents, key = dotted.split(".")
    _refuse_misplaced(parents, key)
    section = config
    for parent in parents:
        if section.get(parent) is None:
            section[parent] = {}
        section = section[parent]
        if not isinstance(section, dict):
            raise ValueError(f"cannot set {dotted}: {parent} has no keys")
    if parents:
        for conflict in _conflicts(parents[-1], section, {key: value}):
            section.pop(conflict, None)
    if _restores_default(".".join(parents), key, value):
        section.pop(key, None)
    else:
        section[key] = value


def _restores_default(section: str, key: str, value: Any) -> bool:
    """Null unsets a key. The engine's seed is the exception, since None asks for a random one."""
    is_known = key in _SECTION_KEYS.get(section, ())
    return value is None and is_known and (section, key) != ("engine", "seed")


def _conflicts(name: str, old: Values, new: Values) -> set[str]:
    """Returns the old keys of a mapping that cannot stand beside the new ones."""
    if name != "task":
        return engine_conflicts(name, old, new)
    conflicts = set()
    task_name = new.get("name")
    if isinstance(task_name, str) and task_name in TASKS and task_name != old.get("name"):
        # The new task keeps the keys that it knows, but one task's wording suits no other.
        conflicts = (_SECTION_KEYS["task"] - TASKS[task_name].model_fields.keys()) | _WORDING_KEYS
    if new.get("input") is not None:
        conflicts.add("prompts")
    if new.get("prompts") is not None:
        conflicts.add("input")
    return conflicts


def _refuse_misplaced(parents: list[str], key: str) -> None:
    """Points `temperature=1` or `engine.temperature=1` to the section that has the key."""
    known = _SECTION_KEYS.get(parents[0]) if parents else set(RunConfig.model_fields)
    if len(parents) > 1 or not known or key in known:
        return
    for section, keys in _SECTION_KEYS.items():
        if key in keys:
            dotted = ".".join([*parents, key])
            raise ValueError(f"unknown key {dotted!r}; did you mean '{section}.{key}'?")
