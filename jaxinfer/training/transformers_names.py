"""What a model in transformers calls its tensors, whatever names its checkpoint has."""

from typing import Any

from jaxinfer.checkpoint.hf_config import text_model_of
from jaxinfer.checkpoint.parts import Parts
from jaxinfer.model.family import Family
from jaxinfer.model.mixers.latent_attention import LatentAttention
from jaxinfer.model.spec import ModelSpec

_PREFIXES = {"gpt2": "transformer.", "gpt_neox": "gpt_neox."}


def model_prefix(family: Family) -> str:
    """What stands before every name but the head's."""
    return _PREFIXES.get(family.model_type, "model.")


def adapter_prefix(family: Family, stored_config: dict[str, Any]) -> str:
    """The prefix in the model that `AutoModelForCausalLM` builds, which PEFT then adapts."""
    if text_model_of(stored_config) is None:
        return model_prefix(family)
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    built = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(stored_config["model_type"])
    return model_prefix(family) if built == family.architecture else "model.language_model."


def way_in_transformers(name: str, ways: list[Parts], spec: ModelSpec, family: Family) -> Parts:
    """Of the ways to store a weight, the one that matches transformers' modules."""
    if ways[-1].is_stacked or family.model_type == "phi3":  # Phi-3 fuses what Llama keeps apart.
        return ways[-1]
    mixer = spec.layers[0].mixer
    has_plain_queries = isinstance(mixer, LatentAttention) and not mixer.query_rank
    return ways[-1] if has_plain_queries and name.endswith(".query.weight") else ways[0]
