"""The gated MLP of Llama and its relatives: down(activation(gate(x)) * up(x))."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh

from jaxinfer.model.linear import project
from jaxinfer.model.matmul import all_reduce_dtype, transfer_dtype
from jaxinfer.model.spec import HiddenStates, ModelSpec
from jaxinfer.model.weights import Linear, describe_linear

Activation = Literal["silu", "gelu", "gelu_tanh"]

_ACTIVATIONS = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}
FLOAT16_ROOM = 2.0**15


@struct.dataclass
class GatedWeights:
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class GatedMLP:
    intermediate_size: int
    activation: Activation = "silu"
    bias: bool = False

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> GatedWeights:
        hidden = {"hidden": spec.hidden_size}
        intermediate = {"intermediate": self.intermediate_size}
        both = {"gate_up": 2} | intermediate
        return GatedWeights(
            gate_up=describe_linear(hidden, both, outputs_first, bias=self.bias),
            down=describe_linear(intermediate, hidden, outputs_first, bias=self.bias),
        )

    def forward(
        self, spec: ModelSpec, mesh: Mesh, weights: GatedWeights, x: HiddenStates
    ) -> HiddenStates:
        return self.apply(spec, weights, x, all_reduce_dtype(spec, mesh))

    def apply(
        self, spec: ModelSpec, weights: GatedWeights, x: HiddenStates, result_dtype: str
    ) -> HiddenStates:
        """Like `forward`, for a caller that decides how the devices' results are summed."""
        gate_up = project(weights.gate_up, x, transfer_dtype(spec))
        activate = _ACTIVATIONS[self.activation]
        gated = activate(gate_up[:, 0]) * gate_up[:, 1]  # type: ignore[operator]
        if spec.dtype != "float16":
            return project(weights.down, gated, result_dtype)
        # No norm bounds these values, and in real models they pass float16's largest number.
        excess = jnp.maximum(jnp.abs(gated).max(axis=1, keepdims=True) / FLOAT16_ROOM, 1)
        output = project(dataclasses.replace(weights.down, bias=None), gated / excess) * excess
        return output if weights.down.bias is None else output + weights.down.bias
