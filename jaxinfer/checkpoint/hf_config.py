"""Recognizes the family of a config.json, and has transformers fill in its defaults."""

import copy
from typing import Any

from jaxinfer.model.families import all_families
from jaxinfer.model.family import Family, HFConfig
from jaxinfer.utils.errors import first_line


def family_of(values: dict[str, Any]) -> Family:
    """Returns the family that a config.json describes, or raises if jaxinfer cannot run it."""
    families = all_families()
    family = families.get(str(values.get("model_type")))
    names = values.get("architectures") or []
    if family is None or any(name.lower() != family.architecture.lower() for name in names):
        found = f"{', '.join(names)} (model_type {values.get('model_type')!r})".strip()
        supported = ", ".join(family.architecture for family in families.values())
        raise ValueError(f"architecture {found} is not supported; these are: {supported}")
    if values.get("use_bidirectional_attention"):
        raise ValueError("use_bidirectional_attention is not supported: this model cannot generate")
    if values.get("is_causal") is False:
        raise ValueError("is_causal: false is not supported: this model cannot generate")
    return family


def parse_config(values: dict[str, Any]) -> HFConfig:
    """Returns transformers' config object, which has defaults and one spelling for each setting."""
    from transformers import CONFIG_MAPPING

    if values.get("model_type") not in all_families():
        family_of(values)  # This raises an error that lists the supported families.
    try:
        return CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))
    except Exception as error:  # transformers' validators raise their own classes.
        raise ValueError(f"config.json: {first_line(error)}") from None


def require_positive(key: str, value: Any) -> None:
    """Raises unless a setting of config.json is a positive number or is left out."""
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise ValueError(f"config.json: {key} should be a positive number, not {value!r}")
