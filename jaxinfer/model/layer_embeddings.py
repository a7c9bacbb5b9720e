"""Gemma 4's per-layer embeddings: a prologue that looks them up, and each layer's use of them."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array

from jaxinfer.model.linear import project
from jaxinfer.model.mlps.gated import ACTIVATIONS, Activation, project_down
from jaxinfer.model.norms import norm
from jaxinfer.model.spec import HiddenStates, ModelSpec, TokenInputs
from jaxinfer.model.weights import Leaf, Linear, Tensor, describe_linear


@struct.dataclass
class LayerEmbeddingWeights:
    embedding: Leaf
    projection: Linear
    projection_norm: Leaf


@dataclass(frozen=True)
class LayerEmbeddings:
    """Gives each layer the sum of a second embedding and of a projection of the first."""

    size: int

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> LayerEmbeddingWeights:
        by_layer = {"layers": len(spec.layers), "layer_input": self.size}
        table = Tensor.of(vocab=spec.vocab_size, layer_inputs=len(spec.layers) * self.size)
        hidden = {"hidden": spec.hidden_size}
        return LayerEmbeddingWeights(
            embedding=replace(table, input_axes=("layer_inputs",)),
            projection=describe_linear(hidden, by_layer, outputs_first, quantizable=False),
            projection_norm=Tensor.of(layer_input=self.size),
        )

    def forward(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: LayerEmbeddingWeights,
        x: HiddenStates,
        inputs: TokenInputs,
    ) -> tuple[HiddenStates, Array]:
        projected = project(spec, mesh, weights.projection, x) * spec.hidden_size**-0.5
        scale = jnp.asarray(self.size**0.5, spec.dtype)  # It is rounded, as it was in training.
        embedded = weights.embedding[inputs.token_ids].astype(jnp.float32) * scale
        both = norm(spec, weights.projection_norm, projected) + embedded.reshape(projected.shape)
        return x, both * 2**-0.5


@struct.dataclass
class EpilogueWeights:
    scale: Leaf
    gate: Linear | None = None
    output: Linear | None = None
    output_norm: Leaf | None = None


@dataclass(frozen=True)
class Gemma4Epilogue:
    """Adds the layer's gated embedding, if the model has any, and scales the whole stream."""

    size: int
    activation: Activation

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> EpilogueWeights:
        scale = replace(Tensor.of(scalar=1), dummy_value=1.0)
        if not self.size:
            return EpilogueWeights(scale)
        hidden = {"hidden": spec.hidden_size}
        layer_input = {"layer_input": self.size}
        return EpilogueWeights(
            scale,
            gate=describe_linear(hidden, layer_input, outputs_first),
            output=describe_linear(layer_input, hidden, outputs_first),
            output_norm=Tensor.of(**hidden),
        )

    def forward(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: EpilogueWeights,
        x: HiddenStates,
        inputs: TokenInputs,
    ) -> HiddenStates:
        if weights.gate and weights.output:
            assert inputs.layer_input is not None
            gates = ACTIVATIONS[self.activation](project(spec, mesh, weights.gate, x))
            output = project_down(spec, mesh, weights.output, gates * inputs.layer_input)
            x += norm(spec, weights.output_norm, output)
        return x * weights.scale
