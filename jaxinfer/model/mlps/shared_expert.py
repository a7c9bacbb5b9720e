"""A mixture of experts beside a shared expert, which every token passes."""

from dataclasses import dataclass

import jax
from flax import struct
from jax.sharding import Mesh

from jaxinfer.model.linear import project
from jaxinfer.model.mlps.experts import ExpertWeights, MixtureOfExperts
from jaxinfer.model.mlps.gated import GatedMLP, GatedWeights
from jaxinfer.model.spec import HiddenStates, ModelSpec, TokenInputs
from jaxinfer.model.weights import Linear, describe_linear


@struct.dataclass
class SharedExpertWeights:
    routed: ExpertWeights
    shared: GatedWeights
    shared_gate: Linear | None


@dataclass(frozen=True)
class WithSharedExpert:
    routed: MixtureOfExperts
    shared: GatedMLP
    gated: bool = False  # Whether a sigmoid gate scales the shared expert's output, as in Qwen.

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> SharedExpertWeights:
        hidden = {"hidden": spec.hidden_size}
        gate = describe_linear(hidden, {"scores": 1}, outputs_first, quantizable=False)
        return SharedExpertWeights(
            routed=self.routed.describe_weights(spec, outputs_first),
            shared=self.shared.describe_weights(spec, outputs_first),
            shared_gate=gate if self.gated else None,
        )

    def forward(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: SharedExpertWeights,
        x: HiddenStates,
        inputs: TokenInputs,
    ) -> HiddenStates:
        with jax.named_scope("shared_expert"):
            shared = self.shared.forward(spec, mesh, weights.shared, x, inputs)
            if weights.shared_gate:
                shared *= jax.nn.sigmoid(project(spec, mesh, weights.shared_gate, x))
        return shared + self.routed.forward(spec, mesh, weights.routed, x, inputs)
