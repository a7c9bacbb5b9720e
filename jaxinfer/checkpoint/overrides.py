"""Applies `hf_overrides` to the content of a config.json.

transformers 4 spells RoPE's settings as `rope_scaling` and `rope_theta`, and transformers 5 as
`rope_parameters`. The config and the overrides may each use either spelling.
"""

import logging
from functools import reduce
from typing import Any

from jaxinfer.checkpoint.hf_config import parse_config
from jaxinfer.utils.errors import brief, closest

logger = logging.getLogger(__name__)

_ROPE_KEYS = {"rope_scaling", "rope_parameters", "rope_theta", "rope_local_base_freq"}
# transformers derives `layer_types` from these keys.
_LAYER_TYPE_SOURCES = {
    "use_sliding_window",
    "max_window_layers",
    "sliding_window_pattern",
    "full_attention_interval",
    "num_hidden_layers",
}


def apply_overrides(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    if not overrides:
        return values
    merged = values | overrides
    if "layer_types" not in overrides and overrides.keys() & _LAYER_TYPE_SOURCES:
        merged.pop("layer_types", None)  # It was derived from the old values.
    if overrides.keys() & _ROPE_KEYS:
        old = getattr(parse_config(values), "rope_parameters", None)
        if not old:
            raise ValueError("hf_overrides: this model has no RoPE to change")
        merged = {key: value for key, value in merged.items() if key not in _ROPE_KEYS}
        merged["rope_parameters"] = _override_rope(old, overrides)
    _warn_of_unknown_keys(values, overrides)
    return merged


def _warn_of_unknown_keys(values: dict[str, Any], overrides: dict[str, Any]) -> None:
    new_keys = overrides.keys() - values.keys() - _ROPE_KEYS
    new_keys -= {"torch_dtype", "quantization_config"}
    if not new_keys:
        return
    known = set(parse_config(values).to_dict()) | _LAYER_TYPE_SOURCES
    for key in sorted(new_keys - known):
        match = closest(key, known)
        hint = f"; did you mean {match!r}?" if match else ""
        logger.warning("hf_overrides: this model's config has no key %r%s", key, hint)


def _override_rope(old: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns the new `rope_parameters`.

    Gemma 3 nests them by kind of layer. An override that names no kind is for full attention.
    """
    is_nested = "full_attention" in old
    old_by_kind = dict(old) if is_nested else {"full_attention": old}
    changes = _scaling_changes(overrides)
    by_kind = reduce(_apply_by_kind, changes, old_by_kind)
    # The two spellings agree if the order in which they are applied makes no difference.
    if by_kind != reduce(_apply_by_kind, reversed(changes), old_by_kind):
        raise ValueError(
            "hf_overrides: rope_scaling and rope_parameters are two spellings of one setting, and "
            "they disagree; give only one"
        )
    for key, kind in (
        ("rope_theta", "full_attention"),
        ("rope_local_base_freq", "sliding_attention"),
    ):
        if key in overrides and kind in by_kind:
            by_kind[kind] = by_kind[kind] | {"rope_theta": overrides[key]}
    return by_kind if is_nested else by_kind["full_attention"]


def _scaling_changes(overrides: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the values of both spellings. If all that are given are empty, scaling is off."""
    given = {key: overrides[key] for key in ("rope_scaling", "rope_parameters") if key in overrides}
    for key, change in given.items():
        if change and not isinstance(change, dict):
            raise ValueError(f"hf_overrides: {key} should be a mapping, not {brief(change)}")
    if given and not any(given.values()):
        return [{"rope_type": "default"}]
    return [change for change in given.values() if change]


def _apply_by_kind(ropes: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    by_kind = change if change.keys() <= ropes.keys() else {"full_attention": change}
    return ropes | {kind: _apply(ropes[kind], part) for kind, part in by_kind.items()}


def _apply(old: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    """A change that names a type replaces the scaling, but keeps `rope_theta`."""
    change = dict(change)
    if "type" in change:
        change.setdefault("rope_type", change.pop("type"))
    if "rope_type" in change:
        old = {key: old[key] for key in ("rope_theta", "partial_rotary_factor") if key in old}
    return old | change
