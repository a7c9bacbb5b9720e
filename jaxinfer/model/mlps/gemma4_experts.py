"""Gemma 4's experts, which run beside its MLP. Each of the two has norms of its own."""

from dataclasses import dataclass, replace

from flax import struct
from jax.sharding import Mesh

from jaxinfer.model.linear import project
from jaxinfer.model.mlps.experts import ExpertWeights, MixtureOfExperts
from jaxinfer.model.mlps.gated import GatedMLP, GatedWeights
from jaxinfer.model.norms import norm, unit_rms
from jaxinfer.model.spec import HiddenStates, ModelSpec, TokenInputs
from jaxinfer.model.weights import Leaf, Tensor


@struct.dataclass
class Gemma4ExpertWeights:
    routed: ExpertWeights
    router_norm: Leaf
    expert_scales: Leaf
    routed_norm: Leaf
    routed_output_norm: Leaf
    shared: GatedWeights
    shared_norm: Leaf
    shared_output_norm: Leaf


@dataclass(frozen=True)
class Gemma4Experts:
    """It takes the residual stream as it is, so its layer has no `mlp_norm`."""

    routed: MixtureOfExperts
    shared: GatedMLP

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> Gemma4ExpertWeights:
        vector = Tensor.of(hidden=spec.hidden_size)
        return Gemma4ExpertWeights(
            routed=self.routed.describe_weights(spec, outputs_first),
            router_norm=vector,
            expert_scales=replace(Tensor.of(scores=self.routed.num_experts), dummy_value=1.0),
            routed_norm=vector,
            routed_output_norm=vector,
            shared=self.shared.describe_weights(spec, outputs_first),
            shared_norm=vector,
            shared_output_norm=vector,
        )

    def forward(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: Gemma4ExpertWeights,
        x: HiddenStates,
        inputs: TokenInputs,
    ) -> HiddenStates:
        x = unit_rms(spec, x)  # The three norms of the input differ only in their weights.
        router_input = x * weights.router_norm * spec.hidden_size**-0.5
        scores = project(spec, mesh, weights.routed.router, router_input)
        routing = self.routed.route(spec, weights.routed, scores)
        routing = routing._replace(weights=routing.weights * weights.expert_scales[routing.experts])
        routed = self.routed.mix(
            spec, mesh, weights.routed, x * weights.routed_norm, inputs, routing
        )
        shared = self.shared.forward(spec, mesh, weights.shared, x * weights.shared_norm, inputs)
        routed = norm(spec, weights.routed_output_norm, routed)
        return routed + norm(spec, weights.shared_output_norm, shared)
