"""Gated DeltaNet: a short convolution, and then a matrix state that each token corrects.

The weights are laid out by key head, each with its value heads, so that devices split them evenly.
"""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxinfer.model.cache import RecurrentCacheSpec
from jaxinfer.model.linear import project
from jaxinfer.model.matmul import all_reduce_dtype
from jaxinfer.model.norms import unit_rms
from jaxinfer.model.spec import HiddenStates, ModelSpec, TokenInputs
from jaxinfer.model.weights import Leaf, Linear, Tensor, describe_linear
from pallas_kernels import DeltaInputs, sum_rows

L2_NORM_EPSILON = 1e-6

Channels = Float[Array, "tokens key_heads channels"]


class RecurrentContext(Protocol):
    """A pytree that knows each token's sequence, and where that sequence's state is kept.

    The engine's is `StateContext`, and training uses `DenseContext`.
    """

    def recent_inputs(self, cache: Any, x: Channels, count: int) -> tuple[list[Channels], Any]:
        """Returns the inputs of each token's last `count` positions, ending with its own. Before a
        sequence's start they are zeros."""

    def delta_rule(
        self, cache: Any, inputs: DeltaInputs
    ) -> tuple[Float[Array, "tokens value_heads value_size"], Any]:
        """Returns each token's output, and the updated cache."""


@struct.dataclass
class DeltaNetWeights:
    qkvz: Linear  # For each key head: its query, its key, its values and their output gates.
    gates: Linear  # For each key head: its value heads' write strengths, and then their time steps.
    conv: Leaf
    log_decay_rate: Leaf
    time_step_bias: Leaf
    output_scale: Leaf  # The weight of the output's norm, which has no offset.
    output: Linear


@dataclass(frozen=True)
class GatedDeltaNet:
    state: RecurrentCacheSpec
    rope: None = None

    def cache_spec(self, dtype: str) -> RecurrentCacheSpec:
        return self.state

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> DeltaNetWeights:
        state = self.state
        hidden = {"hidden": spec.hidden_size}
        heads = {"state_heads": state.num_key_heads}
        values = state.group_size * state.value_size
        conv = Tensor.of(**heads, channels=state.conv_channels, taps=state.conv_taps)
        by_value_head = replace(Tensor.of(**heads, group=state.group_size), dtype="float32")
        gates = heads | {"gate_kind": 2, "group": state.group_size}
        qkvz = heads | {"channels": state.conv_channels + values}
        return DeltaNetWeights(
            qkvz=describe_linear(hidden, qkvz, outputs_first),
            gates=describe_linear(hidden, gates, outputs_first, quantizable=False),
            conv=replace(conv, input_axes=("taps",)),
            log_decay_rate=by_value_head,
            time_step_bias=by_value_head,
            output_scale=replace(Tensor.of(head_size=state.value_size), dummy_value=1.0),
            output=describe_linear(heads | {"channels": values}, hidden, outputs_first),
        )

    def prepare(self, inputs: TokenInputs) -> None:
        return None

    def forward(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: DeltaNetWeights,
        x: HiddenStates,
        prepared: None,
        context: RecurrentContext,
        cache: Any,
    ) -> tuple[HiddenStates, Any]:
        with jax.named_scope("qkv"):
            qkvz = project(spec, mesh, weights.qkvz, x)
            gates = project(spec, mesh, weights.gates, x)
        qkv, output_gates = jnp.split(qkvz, [self.state.conv_channels], axis=2)
        with jax.named_scope("convolution"):
            recent, cache = context.recent_inputs(cache, qkv, self.state.conv_taps)
            qkv = jax.nn.silu(sum(past * weights.conv[..., tap] for tap, past in enumerate(recent)))
        with jax.named_scope("delta_rule"):
            output, cache = context.delta_rule(cache, self._inputs(spec, weights, qkv, gates))
        output = (unit_rms(spec, output) * weights.output_scale).reshape(output_gates.shape)
        with jax.named_scope("output_projection"):
            gated = output * jax.nn.silu(output_gates)
            return project(spec, mesh, weights.output, gated, all_reduce_dtype(spec, mesh)), cache

    def _inputs(
        self, spec: ModelSpec, weights: DeltaNetWeights, qkv: Channels, gates: Array
    ) -> DeltaInputs:
        def unit_length(x: Array) -> Array:
            return x * lax.rsqrt(sum_rows(x * x, spec.batch_invariant) + L2_NORM_EPSILON)

        num_tokens = len(qkv)
        key_size = self.state.key_size
        queries, keys, values = jnp.split(qkv, [key_size, 2 * key_size], axis=2)
        time_steps = jax.nn.softplus(gates[:, :, 1] + weights.time_step_bias)
        return DeltaInputs(
            queries=unit_length(queries) * key_size**-0.5,
            keys=unit_length(keys),
            values=values.reshape(num_tokens, -1, self.state.value_size),
            log_decay=(-jnp.exp(weights.log_decay_rate) * time_steps).reshape(num_tokens, -1),
            beta=jax.nn.sigmoid(gates[:, :, 0]).reshape(num_tokens, -1),
        )
