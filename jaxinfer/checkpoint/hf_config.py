"""Recognizes the family of a config.json, and has transformers fill in its defaults."""

import copy
from typing import Any

from jaxinfer.model.families import all_families
from jaxinfer.model.family import Family, HFConfig
from jaxinfer.utils.errors import first_line

_KEYS_OUTSIDE_TEXT_CONFIG = (
    "eos_token_id", "dtype", "torch_dtype", "quantization_config", "compression_config",
)  # fmt: skip


def family_of(values: dict[str, Any]) -> Family:
    """Returns the family that a config.json describes, or raises if jaxinfer cannot run it."""
    families = all_families()
    family = families.get(str(values.get("model_type")))
    names = values.get("architectures") or []
    if family is None or any(name.lower() != family.architecture.lower() for name in names):
        found = f"{', '.join(names)} (model_type {values.get('model_type')!r})".strip()
        supported = ", ".join(family.architecture for family in families.values())
        raise ValueError(
            f"architecture {found} is not supported; these are: {supported}. To add one of "
            "your own, use the setting `family`"
        )
    if values.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise ValueError("use_bidirectional_attention is not supported: this model cannot generate")
    if values.get("is_causal") is False:
        raise ValueError("is_causal: false is not supported: this model cannot generate")
    return family


def text_model_of(values: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the text model's settings, if the config nests them beside other towers."""
    wrapper = str(values.get("model_type"))
    types = [name for name, family in all_families().items() if wrapper in family.wrappers]
    if not types:
        return None
    from transformers import CONFIG_MAPPING

    text = {"model_type": min(types, key=len)} | (values.get("text_config") or {})
    text |= {key: values[key] for key in _KEYS_OUTSIDE_TEXT_CONFIG if values.get(key) is not None}
    ties_by_default = wrapper in CONFIG_MAPPING and getattr(
        CONFIG_MAPPING[wrapper], "tie_word_embeddings", False
    )
    # Either level may tie the head. If the checkpoint has another, the loader takes that anyway.
    if values.get("tie_word_embeddings", ties_by_default):
        text["tie_word_embeddings"] = True
    return text


def parse_config(values: dict[str, Any]) -> HFConfig:
    """Returns transformers' config object, which has defaults and one spelling for each setting."""
    from transformers import CONFIG_MAPPING

    # For an unknown type, `family_of` raises an error that lists the supported families.
    family = all_families().get(str(values.get("model_type"))) or family_of(values)
    if not family.config_class and family.model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"transformers does not know the model_type {family.model_type!r}; upgrade it, or give "
            "a family of your own a config_class"
        )
    config_class = family.config_class or CONFIG_MAPPING[family.model_type]
    try:  # A borrowed class would warn of a type that is not its own.
        return config_class.from_dict(
            copy.deepcopy(values) | {"model_type": config_class.model_type}
        )
    except Exception as error:  # transformers' validators raise their own classes.
        raise ValueError(f"config.json: {first_line(error)}") from None


def require_positive(key: str, value: Any) -> None:
    """Raises unless a setting of config.json is a positive number or is left out."""
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise ValueError(f"config.json: {key} should be a positive number, not {value!r}")
