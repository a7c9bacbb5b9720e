"""Turns a config.json of transformers 4 or 5 into a `ModelSpec`, and refuses what is unknown."""

import copy
from typing import Any

from jaxinfer.checkpoint.hf_config import family_of, parse_config, require_positive, text_model_of
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.checkpoint.max_length import resolve_max_length
from jaxinfer.checkpoint.overrides import apply_overrides
from jaxinfer.checkpoint.own_family import blame, check_family
from jaxinfer.checkpoint.remembered_config import RememberedConfig
from jaxinfer.checkpoint.rope import RopeSettings
from jaxinfer.model.families import is_built_in
from jaxinfer.model.family import Family, HFConfig
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import Activation, GatedMLP
from jaxinfer.model.spec import ModelSpec
from jaxinfer.utils.errors import first_line

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_POSITIVE_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "max_position_embeddings", "num_experts_per_tok",
    "moe_intermediate_size", "n_shared_experts", "n_group", "topk_group", "top_k_experts",
    "kv_lora_rank", "qk_rope_head_dim", "v_head_dim", "n_embd", "n_head", "n_layer", "n_positions",
)  # fmt: skip


def read_config(files: ModelFiles, overrides: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the text model's settings from config.json, with the overrides applied."""
    values = files.read_json("config.json")
    if (files.folder / "adapter_config.json").exists():
        raise ValueError(
            f"{files.name} is a LoRA adapter, and a whole model is needed here; merge it with "
            "peft: AutoPeftModelForCausalLM"
            f".from_pretrained({files.name!r}).merge_and_unload().save_pretrained(FOLDER)"
            ", into a folder without adapter_config.json"
        )
    if values is None:
        files.refuse_model_in_subfolder()
        raise ValueError(f"{files.name} has no config.json; name a model in transformers' format")
    overrides = copy.deepcopy(overrides or {})
    if text_model := text_model_of(values):
        values = text_model
        overrides |= overrides.pop("text_config", {})
    return apply_overrides(values, overrides)


def make_spec(values: dict[str, Any], dtype: str, max_model_len: int | None) -> ModelSpec:
    """Builds Llama's attention and MLP from the config, and lets the family adjust them."""
    family = family_of(values)
    for key in _POSITIVE_KEYS:
        require_positive(key, values.get(key))
    # A family of the user's own may do anything with transformers' object.
    config = RememberedConfig(values) if is_built_in(family) else parse_config(values)
    dtype = _auto_dtype(values, family) if dtype == "auto" else dtype
    try:
        spec = _make_spec(config, family, dtype, max_model_len)
    except (TypeError, LookupError, AttributeError, ArithmeticError) as error:
        if not is_built_in(family):
            raise blame(family, error) from error
        raise ValueError(
            f"config.json lacks a setting that {family.architecture} needs, or has a wrong one "
            f"({type(error).__name__}: {first_line(error)})"
        ) from error
    if not spec.paged_caches:
        raise ValueError("a model with no attention layer is not supported")
    if isinstance(config, RememberedConfig):
        config.remember()
    else:
        check_family(family, spec)
    return spec


def rope_settings(values: dict[str, Any]) -> list[RopeSettings]:
    """Returns the RoPE settings of each kind of layer that the model has."""
    return _distinct_ropes(_layer_configs(parse_config(values), family_of(values)))


class _LayerConfig:
    """The config as one layer sees it, under Llama's keys."""

    def __init__(self, config: HFConfig, family: Family, index: int, kind: str) -> None:
        self._config = config
        self._own = family.common_keys(config, index)
        self.kind = kind

    def __getattr__(self, key: str) -> Any:
        return self._own[key] if key in self._own else getattr(self._config, key)

    def head_size(self) -> int:
        return getattr(self, "head_dim", None) or self.hidden_size // self.num_attention_heads

    def rope(self) -> RopeSettings | None:
        if not (settings := self.rope_parameters):
            return None
        own = settings.get(self.kind, settings)
        return RopeSettings(own, self.head_size(), self.max_position_embeddings)


def _make_spec(
    config: HFConfig, family: Family, dtype: str, max_model_len: int | None
) -> ModelSpec:
    layers = _layer_configs(config, family)
    ropes = _distinct_ropes(layers)
    if any(rope.rotary_dim != rope.head_size for rope in ropes) and not family.has_partial_rope:
        raise ValueError(
            f"config.json: partial_rotary_factor is not supported for {family.architecture}, nor "
            "by transformers; if the model was trained without it, remove it from that file"
        )
    max_length = resolve_max_length(config, ropes, max_model_len)
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(
            family.make_layer(config, index, _default_attention(own, max_length), _default_mlp(own))
            for index, own in enumerate(layers)
        ),
        max_length=max_length,
        dtype=dtype,
        norm_epsilon=layers[0].rms_norm_eps,
        tied_head=config.tie_word_embeddings,
    )
    if len({rope.original_length for rope in spec.ropes} - {None}) > 1:
        raise ValueError(
            "config.json: layers that extend RoPE at different lengths are not supported"
        )
    return family.adjust_model(config, spec)


def _layer_configs(config: HFConfig, family: Family) -> list[_LayerConfig]:
    has_window = family.has_window and getattr(config, "sliding_window", None)
    default = "sliding_attention" if has_window else "full_attention"
    kinds = getattr(config, "layer_types", None) or [default] * config.num_hidden_layers
    if unknown := set(kinds) - {"sliding_attention", "full_attention", *family.own_layer_types}:
        raise ValueError(f"layer type {unknown.pop()!r} is not supported")
    if not family.has_window:
        kinds = ["full_attention" if kind == "sliding_attention" else kind for kind in kinds]
    return [_LayerConfig(config, family, index, kind) for index, kind in enumerate(kinds)]


def _distinct_ropes(layers: list[_LayerConfig]) -> list[RopeSettings]:
    by_kind = {layer.kind: layer.rope() for layer in layers}
    ropes = [rope for _, rope in sorted(by_kind.items()) if rope]
    return [rope for number, rope in enumerate(ropes) if rope not in ropes[:number]]


def _default_mlp(config: _LayerConfig) -> GatedMLP:
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise ValueError(f"activation {activation!r} is not supported; these are: {known}")
    return GatedMLP(config.intermediate_size, _ACTIVATIONS[activation])


def _default_attention(config: _LayerConfig, max_length: int) -> Attention:
    num_heads = config.num_attention_heads
    num_kv_heads = config.num_key_value_heads or num_heads
    if num_heads % num_kv_heads:
        raise ValueError(
            f"config.json: {num_kv_heads} KV heads do not divide {num_heads} attention heads"
        )
    window = config.sliding_window if config.kind == "sliding_attention" else None
    require_positive("sliding_window", window)
    if window is not None and window >= max_length:
        window = None
    rope = config.rope()
    head_size = config.head_size()
    return Attention(
        num_heads,
        num_kv_heads,
        head_size,
        rope.resolve(max_length) if rope else None,
        score_scale=head_size**-0.5,
        window=window,
    )


def _auto_dtype(values: dict[str, Any], family: Family) -> str:
    stored = values.get("dtype") or values.get("torch_dtype") or family.default_dtype
    return stored if stored in ("bfloat16", "float16") and not family.needs_float32 else "float32"
