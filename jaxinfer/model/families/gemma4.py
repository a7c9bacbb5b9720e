"""Gemma 4's text models: two sizes of head, and perhaps shared KV, layer embeddings and experts."""

from dataclasses import replace
from typing import Any

from jaxinfer.model.families import gemma2, gemma3, llama
from jaxinfer.model.family import Family, HFConfig, TensorNames
from jaxinfer.model.layer_embeddings import Gemma4Epilogue, LayerEmbeddings
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mixers.gemma4_attention import Gemma4Attention
from jaxinfer.model.mlps.experts import MixtureOfExperts
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.mlps.gemma4_experts import Gemma4Experts
from jaxinfer.model.spec import LayerSpec, ModelSpec
from jaxinfer.model.stored_names import expert_names, mlp_names

_PROJECTIONS = {"heads": "q", "qk_heads": "qk", "qkv_heads": "qkv"}
TENSOR_NAMES: TensorNames = {
    **gemma3.TENSOR_NAMES,
    "prologue.embedding": ["embed_tokens_per_layer.weight"],
    "prologue.projection": ["per_layer_model_projection.weight"],
    "prologue.projection_norm": ["per_layer_projection_norm.weight"],
    "attention.qkv": lambda layer: [
        tuple(f"self_attn.{x}_proj.{{param}}" for x in _PROJECTIONS[layer.mixer.projected_axis])
    ],
    **expert_names("feed_forward.routed", "experts"),
    "feed_forward.routed.router": ["router.proj.weight"],
    "feed_forward.router_norm": ["router.scale"],
    "feed_forward.expert_scales": ["router.per_expert_scale"],
    "feed_forward.routed_norm": ["pre_feedforward_layernorm_2.weight"],
    "feed_forward.routed_output_norm": ["post_feedforward_layernorm_2.weight"],
    **mlp_names("feed_forward.shared", "mlp"),
    "feed_forward.shared_norm": ["pre_feedforward_layernorm.weight"],
    "feed_forward.shared_output_norm": ["post_feedforward_layernorm_1.weight"],
    "epilogue.scale": ["layer_scalar"],
    "epilogue.gate": ["per_layer_input_gate.weight"],
    "epilogue.output": ["per_layer_projection.weight"],
    "epilogue.output_norm": ["post_per_layer_input_norm.weight"],
}


def common_keys(config: HFConfig, index: int) -> dict[str, Any]:
    if not hasattr(config, "per_layer_config"):
        raise ValueError("Gemma 4 needs a newer transformers; upgrade it")
    layer = config.per_layer_config[index]
    return {"head_dim": layer.head_dim, "num_key_value_heads": layer.num_key_value_heads}


def _cache_owner(config: HFConfig, index: int) -> int | None:
    """Each of the last layers reads the last layer of its type that has keys and values."""
    kinds = config.layer_types
    first_sharing = len(kinds) - config.num_kv_shared_layers
    if index < first_sharing:
        return None
    owners = [layer for layer in range(first_sharing) if kinds[layer] == kinds[index]]
    if not owners:
        raise ValueError(f"config.json: num_kv_shared_layers leaves layer {index} no keys to read")
    return owners[-1]


def _layer_embedding_size(config: HFConfig) -> int:
    return getattr(config, "hidden_size_per_layer_input", None) or 0


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    mixer = Gemma4Attention.like(
        llama.with_biases(config, attention),
        score_scale=1.0,
        qk_norms=True,
        values_from_keys=config.attention_k_eq_v and config.layer_types[index] == "full_attention",
        cache_owner=_cache_owner(config, index),
    )
    if config.use_double_wide_mlp and mixer.cache_owner is not None:
        mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    epilogue = Gemma4Epilogue(_layer_embedding_size(config), mlp.activation)
    layer = LayerSpec(mixer, mlp, output_norms=True, epilogue=epilogue)
    if not getattr(config, "enable_moe_block", False):
        return layer
    expert = replace(mlp, intermediate_size=config.moe_intermediate_size)
    routed = MixtureOfExperts(expert, config.num_experts, config.top_k_experts, renormalize=True)
    return replace(layer, mlp=Gemma4Experts(routed, mlp), mlp_norm=False)


def adjust_model(config: HFConfig, spec: ModelSpec) -> ModelSpec:
    size = _layer_embedding_size(config)
    prologue = LayerEmbeddings(size) if size else None
    return replace(gemma2.adjust_model(config, spec), norm_offset=0.0, prologue=prologue)


def unused_tensors(spec: ModelSpec) -> list[str]:
    """The published files keep key and value projections in the layers that read another's."""
    sharing = (n for n, cache in enumerate(spec.paged_caches) if cache.owner is not None)
    return [rf"layers\.{index}\.self_attn\.[kv]_(proj|norm)\." for index in sharing]


FAMILY = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    TENSOR_NAMES,
    make_layer,
    adjust_model,
    common_keys=common_keys,
    wrappers=("gemma4",),
    unused_tensors=unused_tensors,
)
