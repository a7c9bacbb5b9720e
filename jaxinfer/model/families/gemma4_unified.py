"""The text model of Gemma 4 12B, which has a type of its own and the same layers."""

from dataclasses import replace

from jaxinfer.model.families import gemma4

FAMILY = replace(
    gemma4.FAMILY,
    model_type="gemma4_unified_text",
    architecture="Gemma4UnifiedForCausalLM",
    wrappers=("gemma4_unified",),
)
