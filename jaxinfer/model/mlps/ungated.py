"""The MLP of GPT-2 and Pythia: down(activation(up(x))), with biases."""

from dataclasses import dataclass

from flax import struct
from jax.sharding import Mesh

from jaxinfer.model.linear import project
from jaxinfer.model.matmul import transfer_dtype
from jaxinfer.model.mlps.gated import ACTIVATIONS, Activation, project_down
from jaxinfer.model.spec import HiddenStates, ModelSpec, TokenInputs
from jaxinfer.model.weights import Linear, describe_linear


@struct.dataclass
class UngatedWeights:
    up: Linear
    down: Linear


@dataclass(frozen=True)
class UngatedMLP:
    intermediate_size: int
    activation: Activation

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> UngatedWeights:
        hidden = {"hidden": spec.hidden_size}
        intermediate = {"intermediate": self.intermediate_size}
        return UngatedWeights(
            up=describe_linear(hidden, intermediate, outputs_first, bias=True),
            down=describe_linear(intermediate, hidden, outputs_first, bias=True),
        )

    def forward(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: UngatedWeights,
        x: HiddenStates,
        inputs: TokenInputs,
    ) -> HiddenStates:
        up = project(spec, mesh, weights.up, x, transfer_dtype(spec))
        return project_down(spec, mesh, weights.down, ACTIVATIONS[self.activation](up))
