"""From a YAML file or a manifest, and overrides from the command line, to the runs to make."""

import copy
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxinfer.experiments.config_keys import (
    Values,
    anchored,
    flattened,
    merged,
    nested,
    parse_override,
    set_key,
    value_at,
)
from jaxinfer.experiments.manifest import DETERMINISTIC, Manifest
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.experiments.run_folder import MANIFEST, read_manifest
from jaxinfer.experiments.tasks import make_task
from jaxinfer.experiments.yaml_text import MAX_BYTES, parse_yaml
from jaxinfer.utils.errors import brief, closest, similar_path, suggest
from jaxinfer.utils.text_files import read_text

SHIPPED = Path(__file__).parent.parent / "configs"
MAX_RUNS = 1000
MAX_EXTENDS = 16
_TOP_KEYS = (*RunConfig.model_fields, "sweep", "extends", "trust_code")
_DERIVED_FROM = {
    "engine.model": {"engine.revision", "engine.dtype", "engine.max_model_len"},
    DETERMINISTIC: {"engine.max_num_batched_tokens", "engine.max_num_seqs"},
    "engine.seed": {"sampling.seed"},
    "engine.sparse_attention": {
        "engine.max_num_batched_tokens",
        "engine.sparse_attention.min_tokens",
    },
    "task.name": {"sampling.max_tokens"},
    "task.subset": {"sampling.max_tokens"},
}


@dataclass(frozen=True)
class Point:
    choices: Values  # its values of the swept keys
    config: RunConfig
    sets_deterministic: bool  # rather than leaving it to the default


@dataclass(frozen=True)
class Plan:
    points: list[Point]
    sweep_folder: Path | None = None
    repeats: Manifest | None = None


def load_plan(name: str, overrides: Iterable[str] = ()) -> Plan:
    path = _find(name, Path())
    values = _read_with_bases(path, [])
    origin = values.pop("origin", None)
    repeats = origin if _is_manifest(path) else None
    beside = path.absolute().parent
    values.setdefault("output_dir", f"{beside}-repeat" if repeats else f"runs/{path.stem}")
    # Another task drops the old one's wording, which must not take a new wording along.
    for dotted, value in sorted(map(parse_override, overrides), key=lambda x: x[0] != "task.name"):
        value = anchored(dotted, value, Path.cwd())
        if dotted == "extends":
            raise ValueError("`extends` belongs in a config file")
        if dotted == "sweep" or dotted.startswith("sweep."):
            change = value if dotted == "sweep" else {dotted.removeprefix("sweep."): value}
            values["sweep"] = {} if change is None else values["sweep"] | _sweep_keys(change)
        else:
            values["sweep"].pop(dotted, None)  # one value, in place of the list
            set_key(values, dotted, value)
            _set_in_options(values["sweep"], dotted, value)
    sweep = {key: options for key, options in values.pop("sweep").items() if options is not None}
    if not sweep:
        return Plan([_point({}, values, origin)], repeats=repeats)
    if not isinstance(values["output_dir"], str) or not values["output_dir"]:
        raise ValueError(f"output_dir should be a folder, not {brief(values['output_dir'])}")
    return Plan(_grid(values, sweep, origin), Path(values["output_dir"]).expanduser())


def is_config(name: str) -> bool:
    """Rather than a model's folder or its name on the hub."""
    path = Path(name).expanduser()
    is_shipped = any(name == file.stem for file in SHIPPED.glob("*.yaml"))
    return not path.is_dir() and (
        is_shipped or path.suffix.lower() in (".yaml", ".yml") or path.name == MANIFEST
    )


def _set_in_options(sweep: Values, dotted: str, value: Any) -> None:
    """An override of a key inside a swept mapping holds for each of its values."""
    for key, options in sweep.items():
        for option in options if options and dotted.startswith(f"{key}.") else ():
            if isinstance(option, dict):
                set_key(nested(key, option), dotted, value)


def _point(choices: Values, values: Values, origin: Manifest | None) -> Point:
    trust_code = values.pop("trust_code", None)
    if not isinstance(trust_code, bool | None):
        raise ValueError(f"trust_code should be true or false, not {brief(trust_code)}")
    config = _run_config(values, origin)
    if origin and not trust_code:
        _refuse_imports(config, origin)
    return Point(choices, config, value_at(values, DETERMINISTIC) is not ...)


def _refuse_imports(config: RunConfig, origin: Manifest) -> None:
    """People pass run folders round as results, and do not read a manifest as they would code."""
    for key, name in config.imports.items():
        if name == origin.setting(key):
            raise ValueError(
                f"the manifest's {key} would import and run {brief(name)}; if you trust that "
                "code, add trust_code=true to `jaxinfer run`, or `trust_code: true` to a config "
                "that extends the manifest"
            )


def _run_config(values: Values, origin: Manifest | None) -> RunConfig:
    """A value that a manifest's run derived from a key is derived anew when that key changes."""
    if origin:
        now = copy.deepcopy(values)
        chosen = set(origin.experiment)
        if origin.setting("sampling.max_tokens") == make_task(origin.config["task"]).token_cap():
            chosen.discard("sampling.max_tokens")
        for source, keys in _DERIVED_FROM.items():
            if value_at(now, source) != origin.setting(source):
                for key in keys - chosen:
                    if value_at(now, key) == origin.setting(key) is not ...:
                        set_key(values, key, None)
    return RunConfig(**values)


def _read_with_bases(path: Path, extended_by: list[Path]) -> Values:
    if path.resolve() in extended_by or len(extended_by) > MAX_EXTENDS:
        raise ValueError(f"{path}: `extends` goes in a circle, or deeper than {MAX_EXTENDS} files")
    if _is_manifest(path):
        values = copy.deepcopy((origin := read_manifest(path)).config)
        values["engine"].pop("distributed", None)  # it describes the launch, not the experiment
        values.pop("output_dir", None)
        values.pop("trust_code", None)  # A manifest cannot vouch for itself.
        return values | {"sweep": {}, "origin": origin}
    values = parse_yaml(read_text(path, MAX_BYTES), str(path))
    if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
        raise ValueError(f"{path} should have the sections engine, sampling, task and output_dir")
    if unknown := [key for key in values if key not in _TOP_KEYS]:
        raise ValueError(
            f"{path}: unknown key {brief(unknown[0])}; {suggest(unknown[0], _TOP_KEYS)}"
        )
    folder = path.absolute().parent
    base_name, own_sweep = values.pop("extends", None), values.pop("sweep", {})
    values = anchored("", values, folder)
    base: Values = {"sweep": {}}
    if base_name is not None:
        if not isinstance(base_name, str):
            raise ValueError(f"{path}: `extends` names one config, not {brief(base_name)}")
        base = _read_with_bases(_find(base_name, folder, path), [*extended_by, path.resolve()])
        base.pop("output_dir", None)  # two experiments cannot share a folder
    fixed = flattened(values)
    sweep = {key: options for key, options in base["sweep"].items() if key not in fixed}
    sweep = {} if own_sweep is None else sweep | anchored("sweep", _sweep_keys(own_sweep), folder)
    return merged(base, values) | {"sweep": sweep}


def _sweep_keys(section: Any) -> Values:
    if not isinstance(section, dict):
        raise ValueError("sweep should map keys to lists, like {sampling.temperature: [0, 0.7]}")
    sweep = flattened(section)
    for key, options in sweep.items():
        if key.split(".")[0] not in ("engine", "sampling", "task"):
            raise ValueError(f"sweep: {key!r} does not start with engine, sampling or task")
        if options is not None and not (isinstance(options, list) and options):
            raise ValueError(f"sweep: {key} needs a list of values, not {brief(options)}")
    return sweep


def _grid(values: Values, sweep: Values, origin: Manifest | None) -> list[Point]:
    if (count := math.prod(map(len, sweep.values()))) > MAX_RUNS:
        raise ValueError(f"the sweep has {count} runs, and the limit is {MAX_RUNS}")
    # The engine's keys change slowest, so that each model is loaded once.
    keys = sorted(sweep, key=lambda key: not key.startswith("engine"))
    points: dict[str, Point] = {}
    for combination in itertools.product(*(sweep[key] for key in keys)):
        choices, own = dict(zip(keys, combination, strict=True)), copy.deepcopy(values)
        name = ",".join(
            f"{key}={_as_file_name(value, sweep[key])}" for key, value in choices.items()
        )
        name = name if len(name) <= 200 else f"{name[:190]}-{_digest(name)}"
        if name in points:
            raise ValueError(f"the sweep lists {name} twice")
        for key in sorted(keys, key=lambda key: (key.count("."), key != "task.name")):
            choice = copy.deepcopy(choices[key])
            if isinstance(choice, dict):
                own = merged(own, nested(key, choice))
            else:
                set_key(own, key, choice)
        own["output_dir"] = str(Path(values["output_dir"], name))
        points[name] = _point(choices, own, origin)
    return list(points.values())


def _as_file_name(value: Any, options: list[Any]) -> str:
    """Where it can, it leaves out a path's folders, so that a sweep can move, and the keys that
    all mappings share."""

    mappings = [option for option in options if isinstance(option, dict)]

    def text_of(option: Any) -> str:
        return option if isinstance(option, str) else json.dumps(option, default=str)

    def gist(option: Any) -> str:
        if isinstance(option, dict) and len(mappings) > 1:
            option = {k: v for k, v in option.items() if any(m.get(k) != v for m in mappings)}
        ending = text_of(option).rpartition("/")[2]
        return re.sub(r"[^\w.+-]+", "_", ending, flags=re.ASCII).strip("_")[:40]

    is_telling = [gist(option).lower() for option in options].count(gist(value).lower()) == 1
    return gist(value) if is_telling else f"{gist(value)}-{_digest(text_of(value))}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def _is_manifest(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    return path.name == MANIFEST or '"format_version"' in read_text(path)[:200]


def _find(name: str, folder: Path, extended_by: Path | None = None) -> Path:
    given = Path(name).expanduser()
    for path in (folder / given, folder / f"{given}.yaml"):
        # A file may extend the shipped config whose name it has taken.
        is_itself = extended_by and path.resolve() == extended_by.resolve() and not given.suffix
        if path.exists() and not path.is_dir() and not is_itself:
            return path
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.yaml"))}
    stem = given.name.removesuffix(".yaml")
    if given.parent in (Path(), Path("configs")) and stem in shipped:
        return shipped[stem]
    match = similar_path(folder / given) or closest(given.stem, shipped)
    if (folder / given / MANIFEST).exists():
        match = folder / given / MANIFEST
    hint = (
        f"did you mean '{match}'?" if match else f"give a YAML file or one of: {', '.join(shipped)}"
    )
    raise ValueError(f"there is no config '{name}'; {hint}")
