"""Turns a YAML file or a manifest, and the command line's overrides, into the runs to make.

Later layers win: the file that `extends` names, the file itself, the sweep, and the overrides.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from jaxinfer.config.paths import with_absolute_paths
from jaxinfer.experiments import repeat, sweep_grid
from jaxinfer.experiments.config_code import locate_code, refuse_imports, take_trust_code
from jaxinfer.experiments.config_keys import TOP_KEYS, merged_config, refuse_misplaced, set_key
from jaxinfer.experiments.config_search import find_config, is_manifest
from jaxinfer.experiments.manifest import DETERMINISTIC, Manifest
from jaxinfer.experiments.overrides import parse_override
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.experiments.run_folder import read_manifest
from jaxinfer.utils.dotted_keys import MISSING, Values, flattened, value_at
from jaxinfer.utils.errors import brief, suggest
from jaxinfer.utils.yaml_text import read_yaml

MAX_EXTENDS = 16


@dataclass(frozen=True)
class PlannedRun:
    choices: Values  # its values of the swept keys
    config: RunConfig
    sets_deterministic: bool  # False if the config leaves `deterministic` to the default.


@dataclass(frozen=True)
class Plan:
    points: list[PlannedRun]  # one for each point of the sweep's grid, or a single one
    sweep_folder: Path | None = None
    repeats: Manifest | None = None  # the manifest of the run that this plan repeats


@dataclass
class _RawConfig:
    """A config that has not been validated yet."""

    values: Values = field(default_factory=dict)
    sweep: sweep_grid.Sweep = field(default_factory=dict)
    manifest: Manifest | None = None  # the manifest that it is or extends
    folders: list[Path] = field(default_factory=list)  # its own, and those of its bases
    overridden: set[str] = field(default_factory=set)  # the keys set on the command line


def load_plan(name: str, overrides: Iterable[str] = ()) -> Plan:
    path = find_config(name, Path())
    raw = _read_with_bases(path, extended_by=[])
    repeats = raw.manifest if is_manifest(path) else None
    default_dir = f"{path.absolute().parent}-repeat" if repeats else f"runs/{path.stem}"
    raw.values.setdefault("output_dir", default_dir)
    _apply_overrides(raw, overrides)
    if not raw.sweep:
        return Plan([_validate({}, raw.values, raw)], repeats=repeats)

    output_dir = raw.values.get("output_dir")
    if not isinstance(output_dir, str) or not output_dir:
        raise ValueError(f"output_dir should be a folder, not {brief(output_dir)}")
    grid = sweep_grid.expand(raw.values, raw.sweep)
    runs = [_validate(choices, values, raw) for choices, values in grid]
    return Plan(runs, sweep_folder=Path(output_dir).expanduser())


def _read_with_bases(path: Path, extended_by: list[Path]) -> _RawConfig:
    if path.resolve() in extended_by or len(extended_by) > MAX_EXTENDS:
        raise ValueError(f"{path}: `extends` goes in a circle, or deeper than {MAX_EXTENDS} files")
    if is_manifest(path):
        manifest = read_manifest(path)
        return _RawConfig(repeat.config_values(manifest), manifest=manifest)

    folder = path.absolute().parent
    values = _read_sections(path)
    base_name = values.pop("extends", None)
    sweep_section = values.pop("sweep", {})
    values = with_absolute_paths("", values, folder)
    base = _RawConfig()
    if base_name is not None:
        if not isinstance(base_name, str):
            raise ValueError(f"{path}: `extends` names one config, not {brief(base_name)}")
        base_path = find_config(base_name, folder, extended_by=path)
        base = _read_with_bases(base_path, [*extended_by, path.resolve()])
        base.values.pop("output_dir", None)  # Two experiments cannot share a folder.

    # A key to which this file gives one value is no longer swept.
    fixed_keys = flattened(values)
    sweep = {key: options for key, options in base.sweep.items() if key not in fixed_keys}
    sweep = sweep_grid.updated_sweep(sweep, sweep_section, folder)
    return _RawConfig(
        merged_config(base.values, values), sweep, base.manifest, [folder, *base.folders]
    )


def _read_sections(path: Path) -> Values:
    values = read_yaml(path)
    if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
        raise ValueError(f"{path} should have the sections engine, sampling, task and output_dir")
    for key, section in values.items():
        try:
            refuse_misplaced([], key, {})
            for inner_key in section if isinstance(section, dict) else ():
                refuse_misplaced([key], inner_key, section)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        if key not in TOP_KEYS:
            raise ValueError(f"{path}: unknown key {brief(key)}; {suggest(key, TOP_KEYS)}")
    return values


def _apply_overrides(raw: _RawConfig, overrides: Iterable[str]) -> None:
    # A new task drops the old one's wording, so its name goes before any new wording.
    parsed = sorted(map(parse_override, overrides), key=lambda pair: pair[0] != "task.name")
    applied = []
    for dotted, value in parsed:
        if dotted == "extends":
            raise ValueError("`extends` belongs in a config file")
        if dotted == "sweep" or dotted.startswith("sweep."):
            section = value if dotted == "sweep" else {dotted.removeprefix("sweep."): value}
            raw.sweep = sweep_grid.updated_sweep(raw.sweep, section, Path.cwd())
        else:
            value = with_absolute_paths(dotted, value, Path.cwd())
            if options := sweep_grid.options_with_feature(raw.sweep, raw.values, dotted):
                for option in options:
                    set_key(option, dotted, value)
                continue
            raw.sweep.pop(dotted, None)  # A key with one value is no longer swept.
            set_key(raw.values, dotted, value)
            raw.overridden.add(dotted)
            applied.append((dotted, value))
    for dotted, value in applied:
        sweep_grid.override_in_options(raw.sweep, dotted, value)


def _validate(choices: Values, values: Values, raw: _RawConfig) -> PlannedRun:
    trust_code = take_trust_code(values)
    if raw.manifest:
        if not trust_code:
            refuse_imports(values, raw.manifest, typed=raw.overridden)
        repeat.unset_stale_defaults(values, raw.manifest)
    locate_code(values, [*raw.folders, Path.cwd()])
    config = RunConfig(**values)
    return PlannedRun(choices, config, value_at(values, DETERMINISTIC) is not MISSING)
