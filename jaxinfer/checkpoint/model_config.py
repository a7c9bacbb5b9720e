"""Turns a config.json of transformers 4 or 5 into a `ModelSpec`, and refuses what is unknown."""

import copy
from typing import Any

from jaxinfer.checkpoint.hf_config import family_of, parse_config, require_positive
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.checkpoint.max_length import resolve_max_length
from jaxinfer.checkpoint.overrides import apply_overrides
from jaxinfer.checkpoint.rope import RopeSettings
from jaxinfer.model.family import Family, HFConfig
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import Activation, GatedMLP
from jaxinfer.model.rope import Rope
from jaxinfer.model.spec import ModelSpec

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_POSITIVE_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "max_position_embeddings", "num_experts_per_tok",
)  # fmt: skip
_KEYS_OUTSIDE_TEXT_CONFIG = (
    "eos_token_id", "dtype", "torch_dtype", "quantization_config", "compression_config",
)  # fmt: skip


def read_config(files: ModelFiles, overrides: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the text model's settings from config.json, with the overrides applied."""
    values = files.read_json("config.json")
    if (files.folder / "adapter_config.json").exists():
        raise ValueError(
            f"{files.name} is a LoRA adapter; merge it first, with peft: AutoPeftModelForCausalLM"
            f".from_pretrained({files.name!r}).merge_and_unload().save_pretrained(FOLDER)"
            ", into a folder without adapter_config.json"
        )
    if values is None:
        files.refuse_model_in_subfolder()
        raise ValueError(f"{files.name} has no config.json; name a model in transformers' format")
    overrides = copy.deepcopy(overrides or {})
    if values.get("model_type") == "gemma3":  # Its text model is nested beside a vision tower.
        outer = {key: values[key] for key in _KEYS_OUTSIDE_TEXT_CONFIG if key in values}
        values = values.get("text_config", {}) | outer | {"model_type": "gemma3_text"}
        overrides |= overrides.pop("text_config", {})
    return apply_overrides(values, overrides)


def make_spec(values: dict[str, Any], dtype: str, max_model_len: int | None) -> ModelSpec:
    """Builds Llama's attention and MLP from the config, and lets the family adjust them."""
    family = family_of(values)
    for key in _POSITIVE_KEYS:
        require_positive(key, values.get(key))
    config = parse_config(values)
    kinds = _layer_kinds(config, family)
    mlp = _default_mlp(config)
    attention_by_kind, max_length = _default_attention(config, family, kinds, max_model_len)
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(
            family.make_layer(config, index, attention_by_kind[kind], mlp)
            for index, kind in enumerate(kinds)
        ),
        max_length=max_length,
        dtype=_stored_dtype(values) if dtype == "auto" else dtype,
        norm_epsilon=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
    )
    return family.adjust_model(config, spec)


def rope_settings(values: dict[str, Any]) -> list[RopeSettings]:
    """Returns the RoPE settings of each kind of layer that the model has."""
    config = parse_config(values)
    return list(_rope_by_kind(config, _layer_kinds(config, family_of(values))).values())


def _head_size(config: HFConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _layer_kinds(config: HFConfig, family: Family) -> list[str]:
    """Returns "full_attention" or "sliding_attention" for each layer."""
    has_window = family.has_window and config.sliding_window
    default = "sliding_attention" if has_window else "full_attention"
    kinds = getattr(config, "layer_types", None) or [default] * config.num_hidden_layers
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise ValueError(f"layer type {unknown.pop()!r} is not supported")
    return kinds


def _rope_by_kind(config: HFConfig, kinds: list[str]) -> dict[str, RopeSettings]:
    return {
        kind: RopeSettings(
            config.rope_parameters.get(kind, config.rope_parameters),
            _head_size(config),
            config.max_position_embeddings,
        )
        for kind in sorted(set(kinds))
    }


def _default_mlp(config: HFConfig) -> GatedMLP:
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise ValueError(f"activation {activation!r} is not supported; these are: {known}")
    return GatedMLP(config.intermediate_size, _ACTIVATIONS[activation])


def _default_attention(
    config: HFConfig, family: Family, kinds: list[str], max_model_len: int | None
) -> tuple[dict[str, Attention], int]:
    """Returns the attention of each kind of layer, and the longest sequence that RoPE allows."""
    num_heads = config.num_attention_heads
    num_kv_heads = config.num_key_value_heads or num_heads
    if num_heads % num_kv_heads:
        raise ValueError(
            f"config.json: {num_kv_heads} KV heads do not divide {num_heads} attention heads"
        )
    window = config.sliding_window if family.has_window else None
    require_positive("sliding_window", window)
    ropes, max_length = _resolve_ropes(config, family, kinds, max_model_len)
    if window is not None and window >= max_length:
        window = None
    head_size = _head_size(config)
    attention_by_kind = {
        kind: Attention(
            num_heads,
            num_kv_heads,
            head_size,
            rope,
            score_scale=head_size**-0.5,
            window=window if kind == "sliding_attention" else None,
        )
        for kind, rope in ropes.items()
    }
    return attention_by_kind, max_length


def _resolve_ropes(
    config: HFConfig, family: Family, kinds: list[str], max_model_len: int | None
) -> tuple[dict[str, Rope], int]:
    settings = _rope_by_kind(config, kinds)
    is_partial = any(rope.rotary_dim != rope.head_size for rope in settings.values())
    if is_partial and not family.has_partial_rope:
        raise ValueError(
            f"config.json: partial_rotary_factor is not supported for {family.architecture}, nor "
            "by transformers; if the model was trained without it, remove it from that file"
        )
    max_length = resolve_max_length(config, list(settings.values()), max_model_len)
    ropes = {kind: rope.resolve(max_length) for kind, rope in settings.items()}
    if len({rope.original_length for rope in ropes.values()} - {None}) > 1:
        raise ValueError(
            "config.json: layers that extend RoPE at different lengths are not supported"
        )
    return ropes, max_length


def _stored_dtype(values: dict[str, Any]) -> str:
    stored = values.get("dtype") or values.get("torch_dtype")
    return stored if stored in ("bfloat16", "float16") else "float32"
