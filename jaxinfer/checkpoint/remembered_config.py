"""Spares a warm start the import of transformers' config classes, which takes seconds.

They import torch wherever it is installed. So what was read from a config is kept on disk.
"""

import copy
import importlib.metadata
import json
from functools import cached_property
from typing import Any

from jaxinfer.checkpoint.hf_config import parse_config
from jaxinfer.model.family import HFConfig
from jaxinfer.utils.disk_cache import CacheEntry, cache_root
from jaxinfer.utils.source import source_digest


class RememberedConfig:
    """It has the attributes of `parse_config(values)`, and calls that only for a new one."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._source = source_digest()
        key = values, self._source, importlib.metadata.version("transformers")
        self._entry = CacheEntry(cache_root() / "configs", key)
        # Each name has a list of its one value, or an empty list if the config lacks it.
        self._known: dict[str, list[Any]] = json.loads(self._entry.read() or "{}")
        self._num_stored = len(self._known)

    def __getattr__(self, name: str) -> Any:
        if name not in self._known:
            found = [getattr(self._parsed, name)] if hasattr(self._parsed, name) else []
            if not _is_json(found):
                return found[0]
            self._known[name] = found
        if not self._known[name]:
            raise AttributeError(f"the config has no attribute {name!r}")
        return copy.deepcopy(self._known[name][0])

    def remember(self) -> None:
        if self._source and len(self._known) > self._num_stored:
            self._entry.write(json.dumps(self._known).encode())

    @cached_property
    def _parsed(self) -> HFConfig:
        return parse_config(self._values)


def _is_json(value: Any) -> bool:
    """Whether it comes back from JSON as it is. A tuple would not, for example."""
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (bool, int, float, str)
