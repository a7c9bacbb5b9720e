"""Phi-3, Phi-3.5 and Phi-4-mini: Mistral whose RoPE may turn only a part of each head."""

from jaxinfer.model.families import llama, mistral
from jaxinfer.model.family import Family

FAMILY = Family(
    "phi3", "Phi3ForCausalLM", llama.TENSOR_NAMES, mistral.make_layer, has_partial_rope=True
)
