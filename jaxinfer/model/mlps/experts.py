"""A mixture of experts: a router sends each token to the best few of many gated MLPs."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxinfer.model.linear import PackedWeight, all_reduce, project
from jaxinfer.model.matmul import all_reduce_dtype
from jaxinfer.model.mlps.gated import GatedMLP, GatedWeights
from jaxinfer.model.sharding import partition, tensor_parallel_size
from jaxinfer.model.spec import HiddenStates, ModelSpec
from jaxinfer.model.weights import Linear, Tensor, describe_linear
from pallas_kernels import cut_into_tiles

MIN_TILE_ROWS = 8
MAX_TILE_ROWS = 256

ExpertIds = Int[Array, "tokens top_k"]


@struct.dataclass
class ExpertWeights:
    """`gate_up` and `down` have a leading axis of experts."""

    gate_up: Linear
    down: Linear
    router: Linear


@dataclass(frozen=True)
class MixtureOfExperts:
    expert: GatedMLP
    num_experts: int
    top_k: int
    renormalize: bool  # Whether the router's weights for a token's experts are made to sum to 1.

    def __post_init__(self) -> None:
        if self.top_k > self.num_experts:
            raise ValueError("config.json: num_experts_per_tok exceeds the number of experts")

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> ExpertWeights:
        def stacked(tensor: Tensor) -> Linear:
            axes = ("experts", *tensor.axes)
            shape = (self.num_experts, *tensor.shape)
            return Linear(dataclasses.replace(tensor, axes=axes, shape=shape))

        one = self.expert.describe_weights(spec, outputs_first=False)
        hidden = {"hidden": spec.hidden_size}
        router = describe_linear(hidden, {"experts": self.num_experts}, outputs_first)
        return ExpertWeights(stacked(one.gate_up.weight), stacked(one.down.weight), router)

    def forward(
        self, spec: ModelSpec, mesh: Mesh, weights: ExpertWeights, x: HiddenStates
    ) -> HiddenStates:
        with jax.named_scope("router"):
            probabilities = jax.nn.softmax(project(weights.router, x))
            router_weights, expert_ids = lax.top_k(probabilities, self.top_k)
            if self.renormalize:
                router_weights /= router_weights.sum(axis=1, keepdims=True)

        @jax.named_scope("experts")
        def mix(
            gate_up: Array, down: Array, x: Array, expert_ids: Array, router_weights: Array
        ) -> Array:
            outputs = self._run_experts(spec, gate_up, down, x, expert_ids)
            return (outputs * router_weights[..., None]).sum(axis=1)

        gate_up = weights.gate_up.weight
        down = weights.down.weight
        # No `shard_map` here, since the NNX module's arrays may be on any mesh of its user's.
        if tensor_parallel_size(mesh.shape) == 1:
            return mix(gate_up, down, x, expert_ids, router_weights)

        # Each device has a slice of every expert, so one sum after the loop joins them all.
        def sliced(weight: Array, linear: Linear) -> jax.P:
            is_packed = isinstance(weight, PackedWeight)
            return partition("shards") if is_packed else partition(*linear.weight.axes)

        tensors = self.describe_weights(spec, outputs_first=False)
        whole = partition()
        return jax.shard_map(
            lambda *local: all_reduce(mix(*local), all_reduce_dtype(spec, mesh)),
            mesh=mesh,
            in_specs=(sliced(gate_up, tensors.gate_up), sliced(down, tensors.down), *[whole] * 3),
            out_specs=whole,
            check_vma=False,
        )(gate_up, down, x, expert_ids, router_weights)

    def _run_experts(
        self, spec: ModelSpec, gate_up: Array, down: Array, x: HiddenStates, expert_ids: ExpertIds
    ) -> Float[Array, "tokens top_k hidden"]:
        """Sorts the (token, expert) pairs by expert, and runs them a tile at a time."""
        num_pairs = expert_ids.size
        usual_rows = min(num_pairs // self.num_experts, MAX_TILE_ROWS)
        tile_rows = min(len(x), max(MIN_TILE_ROWS, usual_rows))
        order = jnp.argsort(expert_ids.ravel())
        group_sizes = jnp.bincount(expert_ids.ravel(), length=self.num_experts)
        group_starts = jnp.cumsum(group_sizes) - group_sizes
        tiles = cut_into_tiles(group_sizes, tile_rows, num_pairs)
        inputs = jnp.pad(x[order // self.top_k], ((0, tile_rows), (0, 0)))

        def run_tile(tile: Array, outputs: Array) -> Array:
            expert = tiles.sequence[tile]
            start = group_starts[expert] + tiles.offset[tile]

            def run() -> Array:
                weights = GatedWeights(Linear(gate_up[expert]), Linear(down[expert]))
                rows = lax.dynamic_slice_in_dim(inputs, start, tile_rows)
                result = self.expert.apply(spec, weights, rows, "float32")
                # What spills past the expert's last pair is overwritten by the tiles that follow.
                return lax.dynamic_update_slice_in_dim(outputs, result, start, 0)

            return lax.cond(tile < tiles.used, run, lambda: outputs)

        # The trip count is fixed, because gradients cannot flow through a loop of unknown length.
        # Every row is overwritten. Starting from zeros, XLA would make all layers' buffers at once.
        outputs = lax.fori_loop(0, min(num_pairs, len(tiles.sequence)), run_tile, inputs)
        return outputs[jnp.argsort(order)].reshape(*expert_ids.shape, -1)


def has_experts(spec: ModelSpec) -> bool:
    return any(isinstance(layer.mlp, MixtureOfExperts) for layer in spec.layers)
