"""`hf_overrides`, in either spelling, on a config in either spelling."""

import logging
from functools import reduce
from typing import Any

from jaxinfer.checkpoint.hf_config import parse_config
from jaxinfer.utils.errors import brief, closest

logger = logging.getLogger(__name__)

_ROPE_KEYS = {"rope_scaling", "rope_parameters", "rope_theta", "rope_local_base_freq"}
_LAYER_TYPE_SOURCES = {
    "use_sliding_window",
    "max_window_layers",
    "sliding_window_pattern",
    "num_hidden_layers",
}


def apply_overrides(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    if not overrides:
        return values
    merged = values | overrides
    if "layer_types" not in overrides and overrides.keys() & _LAYER_TYPE_SOURCES:
        merged.pop("layer_types", None)  # it was derived from the old values
    if overrides.keys() & _ROPE_KEYS:
        merged = {key: value for key, value in merged.items() if key not in _ROPE_KEYS}
        merged["rope_parameters"] = _new_rope(parse_config(values).rope_parameters, overrides)
    if (
        unknown := overrides.keys()
        - values.keys()
        - _ROPE_KEYS
        - {"torch_dtype", "quantization_config"}
    ):
        known = set(parse_config(values).to_dict()) | _LAYER_TYPE_SOURCES
        for key in sorted(unknown - known):
            hint = f"; did you mean {match!r}?" if (match := closest(key, known)) else ""
            logger.warning("hf_overrides: this model's config has no key %r%s", key, hint)
    return merged


def _new_rope(old: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Gemma 3 has settings for each kind of layer, and a plain override is for the global kind."""
    nested = "full_attention" in old
    ropes = dict(old) if nested else {"full_attention": old}
    changes = _scaling_changes(overrides)
    changed = reduce(_changed_by_kind, changes, ropes)
    if changed != reduce(_changed_by_kind, reversed(changes), ropes):
        raise ValueError(
            "hf_overrides: rope_scaling and rope_parameters are two spellings of one setting, and "
            "they disagree; give only one"
        )
    ropes = changed
    for key, kind in (
        ("rope_theta", "full_attention"),
        ("rope_local_base_freq", "sliding_attention"),
    ):
        if key in overrides and kind in ropes:
            ropes[kind] = ropes[kind] | {"rope_theta": overrides[key]}
    return ropes if nested else ropes["full_attention"]


def _scaling_changes(overrides: dict[str, Any]) -> list[dict[str, Any]]:
    """An empty value turns scaling off, unless the other spelling has a value."""
    given = {key: overrides[key] for key in ("rope_scaling", "rope_parameters") if key in overrides}
    for key, change in given.items():
        if change and not isinstance(change, dict):
            raise ValueError(f"hf_overrides: {key} should be a mapping, not {brief(change)}")
    if given and not any(given.values()):
        return [{"rope_type": "default"}]
    return [change for change in given.values() if change]


def _changed_by_kind(ropes: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    by_kind = change if change.keys() <= ropes.keys() else {"full_attention": change}
    return ropes | {kind: _changed(ropes[kind], part) for kind, part in by_kind.items()}


def _changed(old: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    """A change that names a type replaces the scaling, but keeps the base."""
    change = dict(change)
    if "type" in change:
        change.setdefault("rope_type", change.pop("type"))
    if "rope_type" in change:
        old = {key: old[key] for key in ("rope_theta", "partial_rotary_factor") if key in old}
    return old | change
