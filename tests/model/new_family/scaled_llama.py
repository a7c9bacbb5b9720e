"""A made-up family: Llama with one more tensor in each layer, which scales the MLP's output."""

from dataclasses import dataclass

from flax import struct
from jax.sharding import Mesh
from transformers import LlamaConfig

from jaxinfer.modeling import (
    LLAMA_TENSOR_NAMES,
    Family,
    GatedMLP,
    GatedWeights,
    HiddenStates,
    LayerSpec,
    ModelSpec,
    Tensor,
    TokenInputs,
)

TENSOR_NAMES = {
    **LLAMA_TENSOR_NAMES,
    "feed_forward.output_scale": ["mlp.output_scale"],
}


@struct.dataclass
class ScaledWeights(GatedWeights):
    output_scale: Tensor


@dataclass(frozen=True)
class ScaledMLP(GatedMLP):
    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> ScaledWeights:
        plain = super().describe_weights(spec, outputs_first)
        return ScaledWeights(plain.gate_up, plain.down, Tensor.of(hidden=spec.hidden_size))

    def forward(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: ScaledWeights,
        x: HiddenStates,
        inputs: TokenInputs,
    ) -> HiddenStates:
        return super().forward(spec, mesh, weights, x, inputs) * weights.output_scale


def make_layer(config, index, attention, mlp):
    return LayerSpec(attention, ScaledMLP(mlp.intermediate_size, mlp.activation))


FAMILY = Family(
    "scaled_llama",
    "ScaledLlamaForCausalLM",
    TENSOR_NAMES,
    make_layer,
    has_window=False,
    config_class=LlamaConfig,
)
