"""A run's config: a YAML file, and overrides from the command line."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxinfer.config import EngineConfig, Name, SamplingParams
from jaxinfer.experiments.generate_task import GenerateTask
from jaxinfer.experiments.yaml_text import MAX_BYTES, parse_yaml
from jaxinfer.validation import Settings, brief, closest, read_text, similar_path

SHIPPED = Path(__file__).parent.parent / "configs"

# These may be a path, or else a hub name or a template.
_MAYBE_PATHS = ("model", "tokenizer", "chat_template")
# Overrides of these are taken as typed, so that output_dir=2025 is a folder's name.
_TEXT_KEYS = {"output_dir", "task.input", "engine.revision", *(f"engine.{k}" for k in _MAYBE_PATHS)}
_YAML_FORM = r"""(?s)(\[.*\]|".+"|'.+')\Z"""  # a list, or quoted text
_REPLACES = {"task.input": "prompts", "task.prompts": "input"}


class RunConfig(Settings):
    engine: EngineConfig
    sampling: SamplingParams | None = None  # without it, what the model recommends
    task: GenerateTask
    output_dir: Name


_SECTIONS: dict[str, type[Settings]] = {
    "sampling": SamplingParams,
    "engine": EngineConfig,
    "task": GenerateTask,
}


def load_run_config(name: str, overrides: Iterable[str] = ()) -> RunConfig:
    path = _find(name)
    values = parse_yaml(read_text(path, MAX_BYTES), str(path))
    if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
        raise ValueError(f"{path} should have the sections engine, sampling, task and output_dir")
    _anchor_paths(values, path.absolute().parent)
    values.setdefault("output_dir", f"runs/{path.stem}")
    for override in overrides:
        apply_override(values, override)
    return RunConfig(**values)


def apply_override(values: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not all(dotted.split(".")):
        raise ValueError(f"{brief(override)} is not key=value; write it like sampling.seed=1")
    *parents, key = dotted.split(".")
    for section, settings in _SECTIONS.items():
        is_misplaced = len(parents) < 2 and key in settings.model_fields
        home = _SECTIONS.get(parents[0]) if parents else RunConfig
        if is_misplaced and home and key not in home.model_fields:
            raise ValueError(f"unknown key {dotted!r}; did you mean '{section}.{key}'?")
    for parent in parents:
        if values.get(parent) is None:
            values[parent] = {}
        values = values[parent]
        if not isinstance(values, dict):
            raise ValueError(f"cannot set {dotted}: {parent} has no keys")
    values[key] = _parse_value(dotted, text)
    if dotted in _REPLACES and values[key] is not None:
        values.pop(_REPLACES[dotted], None)


def _parse_value(dotted: str, text: str) -> Any:
    as_typed = dotted in _TEXT_KEYS or (
        dotted == "sampling.stop" and not re.match(_YAML_FORM, text)
    )
    if as_typed and text != "null":
        return text
    value = parse_yaml(text, dotted)
    if value is None and text not in ("null", "~"):
        raise ValueError(f"{dotted}: {text!r} is not a value; write null to unset it")
    return value


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.yaml"))}
    if path.exists() and not path.is_dir():
        return path
    if (
        path.parent in (Path(), Path("configs"))
        and (stem := path.name.removesuffix(".yaml")) in shipped
    ):
        return shipped[stem]
    match = similar_path(path) or closest(path.stem, shipped)
    hint = (
        f"did you mean '{match}'?" if match else f"give a YAML file or one of: {', '.join(shipped)}"
    )
    raise ValueError(f"there is no config '{name}'; {hint}")


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    task, engine = values.get("task"), values.get("engine")
    if isinstance(task, dict) and isinstance(task.get("input"), str):
        task["input"] = str(folder / Path(task["input"]).expanduser())
    for key in _MAYBE_PATHS if isinstance(engine, dict) else ():
        value = engine.get(key)  # type: ignore[union-attr]
        if isinstance(value, str) and value and "{" not in value:
            path = folder / Path(value).expanduser()
            if key == "chat_template" or value.startswith(".") or path.exists():
                engine[key] = str(path)  # type: ignore[index]
