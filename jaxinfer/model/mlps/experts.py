"""A mixture of experts: a router sends each token to the best few of many gated MLPs."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxinfer.model.collectives import all_reduce
from jaxinfer.model.linear import PackedWeight, project
from jaxinfer.model.matmul import all_reduce_dtype, transfer_dtype
from jaxinfer.model.mlps.gated import GatedMLP, GatedWeights, excess_over_float16
from jaxinfer.model.mlps.stacked_linear import StackedLinear
from jaxinfer.model.sharding import MODEL_AXIS, partition, tensor_parallel_size
from jaxinfer.model.spec import MLP, HiddenStates, ModelSpec, TokenInputs
from jaxinfer.model.weights import Leaf, Linear, Tensor, describe_linear
from pallas_kernels import choose_tile_rows, sort_into_tiles, sum_rows

NO_EXPERT = -1


@struct.dataclass
class ExpertWeights:
    """`gate_up` and `down` have a leading axis of experts."""

    gate_up: Linear
    down: Linear
    router: Linear
    choice_bias: Leaf = None  # See `GroupedExperts`.


class Routing(NamedTuple):
    experts: Int[Array, "tokens top_k"]
    weights: Float[Array, "tokens top_k"]


@dataclass(frozen=True)
class MixtureOfExperts:
    expert: GatedMLP
    num_experts: int
    top_k: int
    renormalize: bool  # Whether the router's weights for a token's experts are made to sum to 1.
    router_bias: bool = False

    def __post_init__(self) -> None:
        if self.top_k > self.num_experts:
            raise ValueError("config.json: num_experts_per_tok exceeds the number of experts")

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> ExpertWeights:
        experts = "parallel_experts" if spec.expert_parallel else "experts"
        units = "whole_intermediate" if spec.expert_parallel else "expert_slices"

        def rename(axes: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(units if axis == "intermediate" else axis for axis in axes)

        def stack(tensor: Tensor) -> Tensor:
            return dataclasses.replace(
                tensor,
                axes=(experts, *rename(tensor.axes)),
                shape=(self.num_experts, *tensor.shape),
                input_axes=rename(tensor.input_axes),
            )

        def stack_linear(linear: Linear) -> Linear:
            return Linear(stack(linear.weight), linear.bias and stack(linear.bias))

        one = self.expert.describe_weights(spec, outputs_first=False)
        hidden = {"hidden": spec.hidden_size}
        scores = {"scores": self.num_experts}
        # A router is small and chooses by narrow margins, so it is never rounded.
        router = describe_linear(
            hidden, scores, outputs_first, bias=self.router_bias, quantizable=False
        )
        return ExpertWeights(stack_linear(one.gate_up), stack_linear(one.down), router)

    def forward(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: ExpertWeights,
        x: HiddenStates,
        inputs: TokenInputs,
    ) -> HiddenStates:
        routing = self.route(spec, weights, project(spec, mesh, weights.router, x))
        return self.mix(spec, mesh, weights, x, inputs, routing)

    @jax.named_scope("router")
    def route(self, spec: ModelSpec, weights: ExpertWeights, scores: Array) -> Routing:
        best_scores, experts = lax.top_k(scores, self.top_k)
        largest = best_scores[:, :1]
        rivals = best_scores if self.renormalize else scores
        total = sum_rows(jnp.exp(rivals - largest), spec.batch_invariant)
        return Routing(experts, jnp.exp(best_scores - largest) / total)

    def mix(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: ExpertWeights,
        x: HiddenStates,
        inputs: TokenInputs,
        routing: Routing,
    ) -> HiddenStates:
        """Returns the weighted sum of each token's experts."""
        # Padding would otherwise make a small step read experts that no real token needs.
        is_real = jnp.asarray(inputs.is_real)[..., None]
        routing = routing._replace(experts=jnp.where(is_real, routing.experts, NO_EXPERT))
        experts = GatedWeights(weights.gate_up, weights.down)
        # No `shard_map` for one device, since the NNX module's arrays may be on any mesh.
        if tensor_parallel_size(mesh.shape) == 1:
            return self._run_experts(spec, experts, x, routing)

        described = self.describe_weights(spec, outputs_first=False)
        tensors = GatedWeights(described.gate_up, described.down)
        return jax.shard_map(
            partial(self._run_share, spec, all_reduce_dtype(spec, mesh)),
            mesh=mesh,
            in_specs=(jax.tree.map(_partition_of, tensors, experts), partition(), partition()),
            out_specs=partition(),
            check_vma=False,
        )(experts, x, routing)

    def _run_share(
        self, spec: ModelSpec, dtype: str, weights: GatedWeights, x: HiddenStates, routing: Routing
    ) -> HiddenStates:
        """Every device has all tokens, so one sum at the end joins their experts or slices."""
        device = lax.axis_index(MODEL_AXIS)
        if spec.expert_parallel:
            first_expert = device * StackedLinear.of(weights.down).num_experts
            routing = routing._replace(experts=routing.experts - first_expert)
        elif weights.down.bias is not None:  # The sum must hold it once.
            down = dataclasses.replace(weights.down, bias=weights.down.bias * (device == 0))
            weights = dataclasses.replace(weights, down=down)
        partial_sums = self._run_experts(spec, weights, x, routing)
        return all_reduce(partial_sums, dtype, spec.batch_invariant)

    @jax.named_scope("experts")
    def _run_experts(
        self, spec: ModelSpec, weights: GatedWeights, x: HiddenStates, routing: Routing
    ) -> HiddenStates:
        """Sorts the tokens by expert, and runs two grouped matmuls. Absent experts add nothing."""
        gate_up = StackedLinear.of(weights.gate_up)
        down = StackedLinear.of(weights.down)
        tile_rows = choose_tile_rows(
            [part.matrices for part in (*gate_up.parts, *down.parts)],
            len(x),
            routing.experts.size // self.num_experts,
            spec.matmul_backend,
            spec.batch_invariant,
        )
        groups = sort_into_tiles(routing.experts, down.num_experts, tile_rows)
        rows = groups.gather(x.astype(spec.dtype))
        if spec.dtype != "float16":
            gated = gate_up.multiply_and_gate(spec, rows, groups.tiles, spec.dtype, self.expert)
            outputs = down.multiply(spec, gated, groups.tiles, transfer_dtype(spec))
            return groups.combine(outputs, routing.weights)

        gated = gate_up.multiply_and_gate(spec, rows, groups.tiles, "float32", self.expert)
        excess = excess_over_float16(gated)
        scaled = (gated / excess).astype(spec.dtype)
        outputs = down._replace(bias=None).multiply(spec, scaled, groups.tiles, "float32")
        return groups.combine(down.add_bias(outputs * excess, groups.tiles), routing.weights)


def _partition_of(tensor: Tensor, weight: Array | PackedWeight) -> jax.P:
    return partition("shards") if isinstance(weight, PackedWeight) else partition(*tensor.axes)


def experts_in(mlp: MLP) -> MixtureOfExperts | None:
    """An MLP that runs something beside its experts keeps those in its field `routed`."""
    routed = getattr(mlp, "routed", mlp)
    return routed if isinstance(routed, MixtureOfExperts) else None


def has_experts(spec: ModelSpec) -> bool:
    return any(experts_in(layer.mlp) for layer in spec.layers)
