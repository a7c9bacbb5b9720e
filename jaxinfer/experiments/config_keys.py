"""Changing a run's config before it is validated, as `extends`, sweeps and overrides all do."""

from typing import Any

from jaxinfer.config import EngineConfig, SamplingParams, vllm_arguments
from jaxinfer.config.merging import engine_conflicts, merged
from jaxinfer.config.paths import is_hub_data
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.experiments.tasks import TASKS
from jaxinfer.experiments.tasks.source import HUB_KEYS
from jaxinfer.scoring.user_code import is_code
from jaxinfer.utils.dotted_keys import Values

TOP_KEYS = (*RunConfig.model_fields, "sweep", "extends", "trust_code")
_SECTION_KEYS = {
    "sampling": set(SamplingParams.model_fields),
    "engine": set(EngineConfig.model_fields),
    "task": {key for task in TASKS.values() for key in task.model_fields},
}
_VLLM_KEYS = {
    "sampling": vllm_arguments.SETTINGS["SamplingParams"],
    "engine": vllm_arguments.SETTINGS["EngineConfig"],
}
# These are lm-eval's and transformers' names for our keys.
_OTHER_SPELLINGS = {
    "limit": "task.samples",
    "num_fewshot": "task.few_shot.count",
    "max_new_tokens": "sampling.max_tokens",
    "max_gen_toks": "sampling.max_tokens",
    "dataset_path": "task.input",
}
_ONE_TASKS_KEYS = {"prompt_template", "answer_prefix", "metric", "extract", "reference_extract"}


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
    section = config
    for parent in parents:
        if section.get(parent) is None:
            section[parent] = {}
        section = section[parent]
        if not isinstance(section, dict):
            raise ValueError(f"cannot set {dotted}: {parent} has no keys")
    refuse_misplaced(parents, key, section)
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
    if name == "few_shot":
        return _source_conflicts(new, has_hub_keys=True)
    if name != "task":
        return engine_conflicts(name, old, new)
    conflicts = _source_conflicts(new, has_hub_keys=is_hub_data(old.get("input")))
    task_name = new.get("name")
    if isinstance(task_name, str) and task_name in TASKS and task_name != old.get("name"):
        # The new task keeps the keys that it knows, apart from the old wording and scoring.
        conflicts |= (old.keys() - TASKS[task_name].model_fields.keys()) | _ONE_TASKS_KEYS
        if not is_hub_data(old.get("input")):
            conflicts.add("subset")
    return conflicts


def _source_conflicts(new: Values, has_hub_keys: bool) -> set[str]:
    conflicts = set()
    if new.get("input") is not None:
        conflicts.add("prompts")
    if new.get("prompts") is not None:
        conflicts.add("input")
    if conflicts and has_hub_keys:
        conflicts.update(["revision"] if is_hub_data(new.get("input")) else HUB_KEYS)
    return conflicts


def homes_of(key: str) -> list[str]:
    """Returns the dotted keys that a bare one may stand for."""
    if key in _OTHER_SPELLINGS:
        return [_OTHER_SPELLINGS[key]]
    return [f"{section}.{key}" for section, keys in _SECTION_KEYS.items() if key in keys]


def refuse_misplaced(parents: list[str], key: str, section: Values) -> None:
    """Points `temperature=1` or `engine.temperature=1` to the section that has the key."""
    known = _SECTION_KEYS.get(parents[0]) if parents else set(RunConfig.model_fields)
    # A user's own task may have any key.
    if len(parents) > 1 or not known or key in known or is_code(section.get("name")):
        return
    if parents and key in _VLLM_KEYS.get(parents[0], ()):  # Validation drops or refuses it.
        return
    homes = ["--dry-run"] if key == "dry_run" else homes_of(key)
    if parents and key in TOP_KEYS:
        homes = [key]
    if homes:
        raise ValueError(f"unknown key {'.'.join([*parents, key])!r}; did you mean {homes[0]!r}?")
