"""What each family of models changes in the one decoder."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxinfer.model.spec import Routing
from jaxinfer.utils.errors import first_line

HFConfig = Any  # a transformers config object


@dataclass(frozen=True)
class Family:
    architecture: str
    traits: Callable[[HFConfig], dict[str, Any]] = lambda config: {}  # fields of ModelSpec
    routing: Callable[[HFConfig, int], Routing | None] = lambda config, layer: None
    has_window: bool = True
    has_partial_rope: bool = False


def _attention_biases(config: HFConfig) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _llama(config: HFConfig) -> dict[str, Any]:
    return _attention_biases(config) | {"feed_forward_bias": config.mlp_bias}


def _qwen3(config: HFConfig) -> dict[str, Any]:
    return _attention_biases(config) | {"qk_norms": True}


def _gemma2(config: HFConfig) -> dict[str, Any]:
    return _attention_biases(config) | {
        "norm_offset": 1.0,
        "output_norms": True,
        "embedding_scale": config.hidden_size**0.5,
        "score_scale": config.query_pre_attn_scalar**-0.5,
        "score_cap": config.attn_logit_softcapping,
        "logit_cap": config.final_logit_softcapping,
    }


def _gemma3(config: HFConfig) -> dict[str, Any]:
    # Its config still has a score cap, which transformers does not apply.
    return _gemma2(config) | {"qk_norms": True, "score_cap": None}


def _mixtral_routing(config: HFConfig, layer: int) -> Routing:
    chosen = config.num_experts_per_tok
    return Routing(config.num_local_experts, chosen, config.intermediate_size, renormalize=True)


def _qwen3_routing(config: HFConfig, layer: int) -> Routing | None:
    if layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step:
        return None
    chosen, hidden = config.num_experts_per_tok, config.moe_intermediate_size
    return Routing(config.num_experts, chosen, hidden, config.norm_topk_prob)


# By the config's `model_type`.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama, has_window=False),
    "mistral": Family("MistralForCausalLM"),
    "mixtral": Family("MixtralForCausalLM", routing=_mixtral_routing),
    "qwen2": Family("Qwen2ForCausalLM", lambda config: {"qkv_bias": True}),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _qwen3, _qwen3_routing),
    "phi3": Family("Phi3ForCausalLM", has_partial_rope=True),
    "gemma2": Family("Gemma2ForCausalLM", _gemma2),
    "gemma3_text": Family("Gemma3ForCausalLM", _gemma3),
}


def family_of(values: dict[str, Any]) -> Family:
    family = FAMILIES.get(str(values.get("model_type")))
    names = values.get("architectures") or []
    if family is None or any(name.lower() != family.architecture.lower() for name in names):
        found = f"{', '.join(names)} (model_type {values.get('model_type')!r})".strip()
        supported = ", ".join(family.architecture for family in FAMILIES.values())
        raise ValueError(f"architecture {found} is not supported; these are: {supported}")
    if values.get("use_bidirectional_attention"):
        raise ValueError("use_bidirectional_attention is not supported: this model cannot generate")
    if values.get("is_causal") is False:
        raise ValueError("is_causal: false is not supported: this model cannot generate")
    return family


def parse_config(values: dict[str, Any]) -> HFConfig:
    """transformers supplies each family's defaults, and joins the old and new spellings."""
    from transformers import CONFIG_MAPPING

    if values.get("model_type") not in FAMILIES:
        family_of(values)
    try:
        return CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))
    except Exception as error:  # its validators raise classes of their own
        raise ValueError(f"config.json: {first_line(error)}") from None
