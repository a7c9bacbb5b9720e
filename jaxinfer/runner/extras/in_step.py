"""The compiled side: a step's extra inputs, and what they do to its forward pass."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxinfer.model import lora
from jaxinfer.model.spec import HiddenStates, TokenInputs
from jaxinfer.model.weights import Weights
from jaxinfer.runner.step_inputs import HostOrDevice

States = Float[Array, "states hidden"]


class AdapterInputs(NamedTuple):
    tables: lora.LoraTables
    slots: HostOrDevice  # [2, rows] Each row's slot, and its place among the whole embeddings.


@struct.dataclass
class InspectionInputs:
    """Layers are data here, so that a sweep over them compiles nothing. An index past the end of
    the vectors adds nothing, and one past the end of the states keeps nothing."""

    vectors: Float[Array, "vectors hidden"]
    vector_indices: HostOrDevice  # [layers, rows]
    state_indices: HostOrDevice  # [layers, tokens] No two in a layer are equal.
    num_states: int = struct.field(pytree_node=False)


class ExtraInputs(NamedTuple):
    adapters: AdapterInputs | None
    inspection: InspectionInputs | None


def apply_adapters(
    inputs: AdapterInputs, weights: Weights, tokens: TokenInputs, rows: Int[Array, " tokens"]
) -> tuple[Weights, TokenInputs]:
    slots, places = jnp.asarray(inputs.slots)[:, rows]
    embeddings = lora.embed(weights.embedding, inputs.tables, tokens.token_ids, places)
    adapted = lora.with_adapters(weights, inputs.tables, slots)
    return adapted, tokens._replace(embeddings=embeddings)


class Inspector:
    """A `LayerHook` that steers each layer's output, and then collects the wanted rows of it."""

    def __init__(self, inputs: InspectionInputs, rows: Int[Array, " tokens"]) -> None:
        self._inputs = inputs
        self._vector_indices = jnp.asarray(inputs.vector_indices)[:, rows]
        self.states: States = jnp.zeros((inputs.num_states, inputs.vectors.shape[1]), jnp.float32)

    def __call__(self, layer: int, hidden: HiddenStates, tokens: TokenInputs) -> HiddenStates:
        inputs = self._inputs
        with jax.named_scope("steering"):
            hidden += inputs.vectors.at[self._vector_indices[layer]].get(mode="fill", fill_value=0)
        with jax.named_scope("hidden_states"):
            kept = self.states.at[inputs.state_indices[layer]]
            self.states = kept.set(hidden, mode="drop", unique_indices=True)
        return hidden
