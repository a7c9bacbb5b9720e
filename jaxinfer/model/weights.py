"""The tree of weights, and a tree of the same form that describes each array.

The fields' names are stored in converted checkpoints, such as `layers.0.attention.qkv.weight`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from flax import struct

from jaxinfer.model.sharding import EXPERT_AXES, HeadCounts
from jaxinfer.model.spec import LayerSpec, ModelSpec

# An array in a model's weights, or a `Tensor` in the tree that describes them.
Leaf = Any
# Logical axes in order, with their sizes.
Axes = Mapping[str, int]


@dataclass(frozen=True)
class Tensor:
    """An array as a single device would hold it. Its axes' names decide how it is sharded."""

    axes: tuple[str, ...]
    shape: tuple[int, ...]
    input_axes: tuple[str, ...] = ()  # A matmul sums over these. Torch stores them last.
    heads: HeadCounts | None = None  # An axis of heads cannot be sharded without them.

    @classmethod
    def of(cls, **axes: int) -> "Tensor":
        return cls(tuple(axes), tuple(axes.values()))

    @property
    def has_experts(self) -> bool:
        """Whether the first axis stacks experts."""
        return self.axes[0] in EXPERT_AXES

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axes, self.shape, strict=True))


@struct.dataclass
class Linear:
    weight: Leaf  # It has the input axes and then the output axes, or is a `PackedWeight`.
    bias: Leaf | None = None
    # An array with the output axes first, which XLA on a CPU multiplies by a few rows faster.
    outputs_first: bool = struct.field(pytree_node=False, default=False)
    # The logical axes of an unstacked weight, which say how a kernel's operands are sharded.
    input_axes: tuple[str, ...] = struct.field(pytree_node=False, default=())
    output_axes: tuple[str, ...] = struct.field(pytree_node=False, default=())


@struct.dataclass
class LayerWeights:
    attention_norm: Leaf
    attention: Any  # The mixer's weights.
    feed_forward_norm: Leaf
    feed_forward: Any  # The MLP's weights.
    attention_output_norm: Leaf | None = None
    feed_forward_output_norm: Leaf | None = None


@struct.dataclass
class Weights:
    embedding: Leaf
    layers: tuple[LayerWeights, ...]
    final_norm: Leaf
    head: Leaf | None = None  # It is None when the head is tied to the embedding.


def describe_weights(spec: ModelSpec, outputs_first: bool = False) -> Weights:
    """A tree with a `Tensor` in place of each array."""
    table = Tensor(("vocab", "hidden"), (spec.vocab_size, spec.hidden_size), ("hidden",))
    return Weights(
        embedding=table,
        layers=tuple(_describe_layer(spec, layer, outputs_first) for layer in spec.layers),
        final_norm=Tensor.of(hidden=spec.hidden_size),
        head=None if spec.tied_head else table,
    )


def describe_linear(
    inputs: Axes,
    outputs: Axes,
    outputs_first: bool,
    *,
    bias: bool = False,
    heads: HeadCounts | None = None,
) -> Linear:
    axes = {**outputs, **inputs} if outputs_first else {**inputs, **outputs}
    return Linear(
        weight=Tensor(tuple(axes), tuple(axes.values()), tuple(inputs), heads),
        bias=Tensor(tuple(outputs), tuple(outputs.values()), (), heads) if bias else None,
        outputs_first=outputs_first,
        input_axes=tuple(inputs),
        output_axes=tuple(outputs),
    )


def has_outputs_first(weights: Weights) -> bool:
    nodes = jax.tree.leaves(weights, is_leaf=lambda node: isinstance(node, Linear))
    return any(isinstance(node, Linear) and node.outputs_first for node in nodes)


def _describe_layer(spec: ModelSpec, layer: LayerSpec, outputs_first: bool) -> LayerWeights:
    norm = Tensor.of(hidden=spec.hidden_size)
    return LayerWeights(
        attention_norm=norm,
        attention=layer.mixer.describe_weights(spec, outputs_first),
        feed_forward_norm=norm,
        feed_forward=layer.mlp.describe_weights(spec, outputs_first),
        attention_output_norm=norm if layer.output_norms else None,
        feed_forward_output_norm=norm if layer.output_norms else None,
    )
