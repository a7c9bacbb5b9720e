"""A made-up family: Llama with one more tensor in each layer, which scales the MLP's output."""

from dataclasses import dataclass

from flax import struct
from jax.sharding import Mesh

from jaxinfer.model.families import llama
from jaxinfer.model.family import Family, HFConfig, TensorNames
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP, GatedWeights
from jaxinfer.model.spec import HiddenStates, LayerSpec, ModelSpec, TokenInputs
from jaxinfer.model.weights import Leaf, Tensor

TENSOR_NAMES: TensorNames = {
    **llama.TENSOR_NAMES,
    "feed_forward.output_scale": ["mlp.output_scale"],
}


@struct.dataclass
class ScaledWeights(GatedWeights):
    output_scale: Leaf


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


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    return LayerSpec(attention, ScaledMLP(mlp.intermediate_size, mlp.activation))


FAMILY = Family(
    "scaled_llama", "ScaledLlamaForCausalLM", TENSOR_NAMES, make_layer, has_window=False
)
