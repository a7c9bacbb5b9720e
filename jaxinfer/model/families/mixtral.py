"""Mixtral: Mistral with a mixture of experts in every layer."""

from jaxinfer.model.families import llama
from jaxinfer.model.family import Family, HFConfig, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.experts import MixtureOfExperts
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec
from jaxinfer.model.stored_names import expert_names

# It was published with `block_sparse_moe`, and transformers 5 calls the same module `mlp`.
_NEWER = expert_names("feed_forward")
TENSOR_NAMES: TensorNames = {
    **llama.TENSOR_NAMES,
    "feed_forward.router": ["mlp.gate.weight", "block_sparse_moe.gate.weight"],
    "feed_forward.gate_up": [
        *_NEWER["feed_forward.gate_up"],
        (
            "block_sparse_moe.experts.{expert}.w1.weight",
            "block_sparse_moe.experts.{expert}.w3.weight",
        ),
    ],
    "feed_forward.down": [
        *_NEWER["feed_forward.down"],
        "block_sparse_moe.experts.{expert}.w2.weight",
    ],
}


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    top_k = config.num_experts_per_tok
    experts = MixtureOfExperts(mlp, config.num_local_experts, top_k, renormalize=True)
    return LayerSpec(attention, experts)


FAMILY = Family("mixtral", "MixtralForCausalLM", TENSOR_NAMES, make_layer)
