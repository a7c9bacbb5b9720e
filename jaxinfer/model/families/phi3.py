"""Phi-3, Phi-3.5 and Phi-4-mini: Mistral with fused tensors, and RoPE on a part of each head."""

from jaxinfer.model.families import llama, mistral
from jaxinfer.model.family import Family, TensorNames

TENSOR_NAMES: TensorNames = {
    **llama.TENSOR_NAMES,
    "attention.qkv": [*llama.TENSOR_NAMES["attention.qkv"], "self_attn.qkv_proj.{param}"],
    "feed_forward.gate_up": [
        *llama.TENSOR_NAMES["feed_forward.gate_up"],
        "mlp.gate_up_proj.{param}",
    ],
}

FAMILY = Family("phi3", "Phi3ForCausalLM", TENSOR_NAMES, mistral.make_layer, has_partial_rope=True)
