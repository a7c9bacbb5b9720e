"""config.json, in transformers 4 or 5 spelling, to a ModelSpec. What is unknown is refused."""

import copy
import json
import logging
from typing import Any

from jaxinfer.checkpoint.families import FAMILIES, Family, HFConfig
from jaxinfer.checkpoint.rope import RopeSettings
from jaxinfer.model.spec import LayerSpec, ModelSpec
from jaxinfer.model_files import ModelFiles
from jaxinfer.validation import closest, first_line

logger = logging.getLogger(__name__)

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")


def read_config(files: ModelFiles, overrides: dict[str, Any] | None) -> dict[str, Any]:
    """The text model's settings, with the overrides applied."""
    values = files.read_json("config.json")
    if values is None and (files.folder / "adapter_config.json").exists():
        raise ValueError(
            f"{files.name} is a LoRA adapter; merge it first, with peft: AutoPeftModelForCausalLM"
            f".from_pretrained({files.name!r}).merge_and_unload().save_pretrained(FOLDER)"
        )
    if values is None:
        raise ValueError(f"{files.name} has no config.json; name a model in transformers' format")
    overrides = copy.deepcopy(overrides or {})
    if values.get("model_type") == "gemma3":  # a text model beside a vision tower
        shared = ("eos_token_id", "dtype", "torch_dtype", "quantization_config")
        outer = {key: values[key] for key in shared if key in values}
        values = values.get("text_config", {}) | outer | {"model_type": "gemma3_text"}
        overrides |= overrides.pop("text_config", {})
    _warn_of_unknown_overrides(values, overrides)
    return _override(values, overrides)


def make_spec(values: dict[str, Any], dtype: str, max_model_len: int | None) -> ModelSpec:
    family = _family(values)
    config = _parse(values)
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    if heads % kv_heads:
        raise ValueError(f"config.json: {kv_heads} KV heads do not divide {heads} attention heads")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise ValueError(f"activation {activation!r} is not supported; these are: {known}")

    layers, max_length = _layers(config, family, head_size, max_model_len)
    fields = {
        "vocab_size": config.vocab_size,
        "width": config.hidden_size,
        "hidden": config.intermediate_size,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "layers": layers,
        "max_length": max_length,
        "dtype": _stored_dtype(values) if dtype == "auto" else dtype,
        "norm_epsilon": config.rms_norm_eps,
        "score_scale": head_size**-0.5,
        "activation": _ACTIVATIONS[activation],
        "tied_head": config.tie_word_embeddings,
    }
    return ModelSpec(**fields | family.traits(config))


def _family(values: dict[str, Any]) -> Family:
    family = FAMILIES.get(str(values.get("model_type")))
    names = values.get("architectures") or []
    if family is None or any(name.lower() != family.architecture.lower() for name in names):
        found = f"{', '.join(names)} (model_type {values.get('model_type')!r})".strip()
        supported = ", ".join(family.architecture for family in FAMILIES.values())
        raise ValueError(f"architecture {found} is not supported; these are: {supported}")
    if quantization := values.get("quantization_config"):
        method = quantization.get("quant_method", "unnamed")
        raise ValueError(f"{method} quantisation is not supported; use the 16-bit checkpoint")
    if values.get("use_bidirectional_attention"):
        raise ValueError("use_bidirectional_attention is not supported: this model cannot generate")
    return family


def _parse(values: dict[str, Any]) -> HFConfig:
    """transformers supplies each family's defaults, and joins the old and new spellings."""
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))
    except Exception as error:  # its validators raise classes of their own
        raise ValueError(f"config.json: {first_line(error)}") from None


def _layers(
    config: HFConfig, family: Family, head_size: int, max_model_len: int | None
) -> tuple[tuple[LayerSpec, ...], int]:
    window = config.sliding_window if family.has_window else None
    kinds = getattr(config, "layer_types", None)
    kinds = (
        kinds or ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
    )
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise ValueError(f"layer type {unknown.pop()!r} is not supported")
    settings = {
        kind: RopeSettings(
            config.rope_parameters.get(kind, config.rope_parameters),
            head_size,
            config.max_position_embeddings,
        )
        for kind in sorted(set(kinds))
    }
    max_length = _max_length(list(settings.values()), max_model_len)
    ropes = {kind: rope.resolve(max_length) for kind, rope in settings.items()}
    for kind, rope in settings.items():
        if ropes[kind] != rope.resolve(rope.original):
            logger.warning(
                "%s RoPE is scaled for max_model_len %d, in short prompts too; with "
                "max_model_len=%d they would get the unscaled frequencies, as in transformers",
                rope.kind, max_length, rope.original,
            )  # fmt: skip
    if window is not None and window >= max_length:
        window = None
    layers = tuple(
        LayerSpec(
            ropes[kind],
            window if kind == "sliding_attention" else None,
            family.routing(config, index),
        )
        for index, kind in enumerate(kinds)
    )
    return layers, max_length


def _max_length(ropes: list[RopeSettings], wanted: int | None) -> int:
    declared = min(rope.declared_length() for rope in ropes)
    if wanted is None or wanted <= declared:
        return wanted or declared
    rope = ropes[0]
    scaling = {"rope_type": "yarn", "original_max_position_embeddings": rope.original}
    extension: dict[str, Any] = {"max_position_embeddings": wanted}
    if rope.kind in ("default", "yarn") and len(ropes) == 1:
        extension["rope_scaling"] = scaling | {"factor": wanted / rope.original}
    raise ValueError(
        f"max_model_len {wanted} exceeds the {declared} tokens that the model declares; to extend "
        f"it, at some cost in quality, pass hf_overrides={json.dumps(extension)}"
    )


def _stored_dtype(values: dict[str, Any]) -> str:
    stored = values.get("dtype") or values.get("torch_dtype")
    return stored if stored in ("bfloat16", "float16") else "float32"


def _override(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A RoPE override in either spelling wins, and keeps the base that it does not mention."""
    merged = values | overrides
    if "layer_types" not in overrides and overrides.keys() & {
        "use_sliding_window", "max_window_layers", "sliding_window_pattern", "num_hidden_layers"
    }:  # fmt: skip
        merged.pop("layer_types", None)  # it was derived from the old values
    if not overrides.keys() & set(_ROPE_KEYS):
        return merged
    ropes = _parse(values).rope_parameters
    old = ropes.get("full_attention", ropes)
    new = old
    for key in ("rope_scaling", "rope_parameters"):
        if key in overrides:
            kept = {
                name: old[name] for name in ("rope_theta", "partial_rotary_factor") if name in old
            }
            new = kept | (overrides[key] or {"rope_type": "default"})
    if "rope_theta" in overrides:
        new = new | {"rope_theta": overrides["rope_theta"]}
    if "full_attention" in new:
        new = {kind: ropes.get(kind, {}) | new.get(kind, {}) for kind in ropes}
    elif "full_attention" in ropes:
        new = ropes | {"full_attention": new}
    merged = {key: value for key, value in merged.items() if key not in _ROPE_KEYS}
    return merged | {"rope_parameters": new}


def _warn_of_unknown_overrides(values: dict[str, Any], overrides: dict[str, Any]) -> None:
    unknown = overrides.keys() - values.keys() - {*_ROPE_KEYS, "torch_dtype", "dtype"}
    if unknown and values.get("model_type") in FAMILIES:
        known = _parse(values).to_dict()
        for key in sorted(unknown - known.keys()):
            match = closest(key, known)
            hint = f"; did you mean {match!r}?" if match else ""
            logger.warning("hf_overrides: this model's config has no key %r%s", key, hint)
