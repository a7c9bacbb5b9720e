"""Adds an architecture: Llama with scalable softmax, whose scores grow with the log of the length.

Each head has a learned factor, stored as `model.layers.N.self_attn.softmax_scale`. To check a
checkpoint of it:

    jaxinfer verify FOLDER --family examples/own_architecture.py:FAMILY
"""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import struct
from transformers import LlamaConfig

import jaxinfer
from jaxinfer import modeling


@struct.dataclass
class Weights(modeling.AttentionWeights):
    softmax_scale: modeling.Tensor | None = None


@dataclass(frozen=True)
class ScalableAttention(modeling.Attention):
    def describe_weights(self, spec, outputs_first):
        plain = super().describe_weights(spec, outputs_first)
        # The axis's name shards it with the heads under tensor parallelism.
        by_head = modeling.Tensor(("heads",), (self.num_heads,), heads=self.heads)
        return Weights(plain.qkv, plain.output, softmax_scale=by_head)

    def prepare(self, inputs):
        return super().prepare(inputs), jnp.log1p(inputs.positions)

    def make_qkv(self, spec, mesh, weights, projected, prepared):
        rotation, log_lengths = prepared
        queries, keys, values = super().make_qkv(spec, mesh, weights, projected, rotation)
        scales = log_lengths[:, None] * weights.softmax_scale
        return queries * scales[..., None], keys, values


def make_layer(config, index, attention, mlp):
    return modeling.LayerSpec(ScalableAttention.like(attention), mlp)


FAMILY = modeling.Family(
    model_type="scalable_llama",
    architecture="ScalableLlamaForCausalLM",
    tensor_names={
        **modeling.LLAMA_TENSOR_NAMES,
        "attention.softmax_scale": ["self_attn.softmax_scale"],
    },
    make_layer=make_layer,
    has_window=False,
    config_class=LlamaConfig,
)

if __name__ == "__main__":
    jaxinfer.register_family(FAMILY)
    # Nobody has trained this one, so it borrows a model's sizes and gets random weights.
    llm = jaxinfer.LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        hf_overrides={"model_type": FAMILY.model_type, "architectures": [FAMILY.architecture]},
        load_format="dummy",
    )
    (result,) = llm.generate("Hello", jaxinfer.SamplingParams(max_tokens=4, ignore_eos=True))
    print(result.outputs[0].token_ids)
