"""Mixtral: Mistral with a mixture of experts in every layer."""

from jaxinfer.model.families import llama
from jaxinfer.model.family import Family, HFConfig, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.experts import MixtureOfExperts
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec

# It was published with `block_sparse_moe`, and transformers 5 calls the same module `mlp`.
TENSOR_NAMES: TensorNames = {
    **llama.TENSOR_NAMES,
    "feed_forward.router": ["mlp.gate.weight", "block_sparse_moe.gate.weight"],
    "feed_forward.gate_up": [
        ("mlp.experts.{expert}.gate_proj.weight", "mlp.experts.{expert}.up_proj.weight"),
        (
            "block_sparse_moe.experts.{expert}.w1.weight",
            "block_sparse_moe.experts.{expert}.w3.weight",
        ),
        "mlp.experts.gate_up_proj",
    ],
    "feed_forward.down": [
        "mlp.experts.{expert}.down_proj.weight",
        "block_sparse_moe.experts.{expert}.w2.weight",
        "mlp.experts.down_proj",
    ],
}


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    top_k = config.num_experts_per_tok
    experts = MixtureOfExperts(mlp, config.num_local_experts, top_k, renormalize=True)
    return LayerSpec(attention, experts)


FAMILY = Family("mixtral", "MixtralForCausalLM", TENSOR_NAMES, make_layer)
