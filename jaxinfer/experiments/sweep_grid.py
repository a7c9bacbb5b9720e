"""Expanding a config's `sweep` section into one config and one folder for each combination."""

import copy
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxinfer.config.paths import with_absolute_paths
from jaxinfer.experiments.config_keys import merged_config, set_key
from jaxinfer.utils.dotted_keys import Values, flattened, nested, value_at
from jaxinfer.utils.errors import brief

MAX_RUNS = 1000
MAX_FOLDER_NAME = 200
# Any mapping under one of these turns a feature on.
_FEATURES = (
    "engine.kv_compression",
    "engine.sparse_attention",
    "engine.sparse_decode",
    "engine.speculative_config",
)

Sweep = dict[str, list[Any]]  # the options of each dotted key


def updated_sweep(sweep: Sweep, section: Any, folder: Path) -> Sweep:
    """Lays a `sweep` section over a sweep. Null removes a key, or the whole sweep."""
    if section is None:
        return {}
    if not isinstance(section, dict):
        raise ValueError("sweep should map keys to lists, like {sampling.temperature: [0, 0.7]}")
    sweep = dict(sweep)
    for key, options in flattened(section).items():
        if key.split(".")[0] not in ("engine", "sampling", "task"):
            raise ValueError(f"sweep: {key!r} does not start with engine, sampling or task")
        if options is None:
            sweep.pop(key, None)
        elif isinstance(options, list) and options:
            sweep[key] = [with_absolute_paths(key, option, folder) for option in options]
        else:
            raise ValueError(f"sweep: {key} needs a list of values, not {brief(options)}")
    return sweep


def override_in_options(sweep: Sweep, dotted: str, value: Any) -> None:
    """Applies an override inside each swept mapping, so that the command line outranks it."""
    for option in _options_around(sweep, dotted):
        set_key(option, dotted, value)


def options_with_feature(sweep: Sweep, values: Values, dotted: str) -> list[Values]:
    """The swept mappings that turn on the feature to which a key belongs, if only they do.

    An override of such a key goes to these alone, or it would turn the feature on in every run.
    """
    feature = dotted.rpartition(".")[0]
    if feature not in _FEATURES or dotted in sweep or isinstance(value_at(values, feature), dict):
        return []
    options = _options_around(sweep, feature)
    return [option for option in options if isinstance(value_at(option, feature), dict)]


def _options_around(sweep: Sweep, dotted: str) -> Iterator[Values]:
    """Yields the swept mappings that could hold the key, each nested under its own."""
    for key, options in sweep.items():
        if dotted.startswith(f"{key}."):
            yield from (nested(key, option) for option in options if isinstance(option, dict))


def expand(values: Values, sweep: Sweep) -> Iterator[tuple[Values, Values]]:
    """Yields each run's choices for the swept keys, and its whole config."""
    num_runs = math.prod(map(len, sweep.values()))
    if num_runs > MAX_RUNS:
        raise ValueError(f"the sweep has {num_runs} runs, and the limit is {MAX_RUNS}")
    # The engine's keys change slowest, so that each model is loaded once.
    keys = sorted(sweep, key=lambda key: not key.startswith("engine"))
    names = set()
    for combination in itertools.product(*(sweep[key] for key in keys)):
        choices = dict(zip(keys, combination, strict=True))
        name = _folder_name(choices, sweep)
        if name in names:
            raise ValueError(f"the sweep lists {name} twice")
        names.add(name)
        output_dir = str(Path(values["output_dir"], name))
        yield choices, _with_choices(values, choices) | {"output_dir": output_dir}


def _with_choices(values: Values, choices: Values) -> Values:
    config = copy.deepcopy(values)
    # Whole mappings and the task's name go first, since they can drop the keys beside them.
    for key in sorted(choices, key=lambda key: (key.count("."), key != "task.name")):
        choice = copy.deepcopy(choices[key])
        if isinstance(choice, dict):
            config = merged_config(config, nested(key, choice))
        else:
            set_key(config, key, choice)
    return config


def _folder_name(choices: Values, sweep: Sweep) -> str:
    """A sweep finds its stored runs by these names, so they must not change between releases."""
    name = ",".join(f"{key}={_unique_label(value, sweep[key])}" for key, value in choices.items())
    if len(name) <= MAX_FOLDER_NAME:
        return name
    return f"{name[: MAX_FOLDER_NAME - 10]}-{_digest(name)}"


def _unique_label(option: Any, options: list[Any]) -> str:
    """Adds a hash to a label that two options share. Some file systems ignore letter case."""
    mappings = [other for other in options if isinstance(other, dict)]
    label = _label(option, mappings)
    if [_label(other, mappings).lower() for other in options].count(label.lower()) == 1:
        return label
    return f"{label}-{_digest(_as_text(option))}"


def _label(option: Any, mappings: list[Values]) -> str:
    """Leaves out the keys that all mappings share, and a path's folders so that it can move."""
    if isinstance(option, dict) and len(mappings) > 1:
        option = {
            key: value
            for key, value in option.items()
            if any(mapping.get(key) != value for mapping in mappings)
        }
    ending = _as_text(option).rpartition("/")[2]
    return re.sub(r"[^\w.+-]+", "_", ending, flags=re.ASCII).strip("_")[:40]


def _as_text(option: Any) -> str:
    return option if isinstance(option, str) else json.dumps(option, default=str)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
