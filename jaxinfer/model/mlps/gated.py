"""The gated MLP of Llama and its relatives: down(activation(gate(x)) * up(x))."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array

from jaxinfer.model.linear import project
from jaxinfer.model.matmul import all_reduce_dtype, transfer_dtype
from jaxinfer.model.spec import HiddenStates, ModelSpec, TokenInputs
from jaxinfer.model.weights import Linear, describe_linear

Activation = Literal["silu", "gelu", "gelu_tanh"]

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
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

    def gate(self, gate: Array, up: Array) -> Array:
        return ACTIVATIONS[self.activation](gate) * up

    @property
    def gate_fits_kernel(self) -> bool:
        """Whether the experts' kernel can apply `gate`. Mosaic has no error function."""
        return self.activation != "gelu"

    def forward(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: GatedWeights,
        x: HiddenStates,
        inputs: TokenInputs,
    ) -> HiddenStates:
        gate_up = project(spec, mesh, weights.gate_up, x, transfer_dtype(spec))
        return project_down(spec, mesh, weights.down, self.gate(gate_up[:, 0], gate_up[:, 1]))


def project_down(spec: ModelSpec, mesh: Mesh, down: Linear, units: Array) -> HiddenStates:
    if spec.dtype != "float16":
        return project(spec, mesh, down, units, all_reduce_dtype(spec, mesh))
    excess = excess_over_float16(units)
    output = project(spec, mesh, dataclasses.replace(down, bias=None), units / excess) * excess
    return output if down.bias is None else output + down.bias


def excess_over_float16(gated: Array) -> Array:
    """What each row must be divided by to fit.

    No norm bounds these values, and in real models they pass float16's largest number.
    """
    return jnp.maximum(jnp.abs(gated).max(axis=1, keepdims=True) / FLOAT16_ROOM, 1)
