"""The tree of weights, and a tree of the same form that describes each array.

The fields' names are stored in converted checkpoints, such as `layers.0.attention.qkv.weight`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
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
    quantizable: bool = False  # Whether `quantization="int4"` or "int8" rounds it.
    dtype: str | None = None  # It is set for the few values that 16 bits would spoil.
    dummy_value: float | None = None  # Dummy weights have this in place of random values.

    @classmethod
    def of(cls, **axes: int) -> "Tensor":
        return cls(tuple(axes), tuple(axes.values()))

    @property
    def has_experts(self) -> bool:
        """Whether the first axis stacks experts."""
        return self.axes[0] in EXPERT_AXES

    @property
    def output_axes(self) -> tuple[str, ...]:
        """Those of one expert, if there are several."""
        return tuple(axis for axis in self.axes[self.has_experts :] if axis not in self.input_axes)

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
    # A `linear.LinearAdapter`, which is attached for one forward pass and is never stored.
    adapter: Any = None


@struct.dataclass
class LayerNorm:
    weight: Leaf
    bias: Leaf


@struct.dataclass
class LayerWeights:
    attention_norm: Leaf | None  # An RMSNorm is one array, and the other kind is a `LayerNorm`.
    attention: Any  # The mixer's weights.
    feed_forward_norm: Leaf | None
    feed_forward: Any  # The MLP's weights.
    attention_output_norm: Leaf | None = None
    feed_forward_output_norm: Leaf | None = None
    epilogue: Any = None


@struct.dataclass
class Weights:
    embedding: Leaf
    layers: tuple[LayerWeights, ...]
    final_norm: Leaf
    head: Leaf | None = None  # It is None when the head is tied to the embedding.
    prologue: Any = None


def describe_weights(spec: ModelSpec, outputs_first: bool = False) -> Weights:
    """A tree with a `Tensor` in place of each array."""
    table = Tensor(("vocab", "hidden"), (spec.vocab_size, spec.hidden_size), ("hidden",))
    return Weights(
        embedding=table,
        layers=tuple(_describe_layer(spec, layer, outputs_first) for layer in spec.layers),
        final_norm=_describe_norm(spec),
        head=None if spec.tied_head else table,
        prologue=spec.prologue and spec.prologue.describe_weights(spec, outputs_first),
    )


def describe_linear(
    inputs: Axes,
    outputs: Axes,
    outputs_first: bool,
    *,
    bias: bool = False,
    heads: HeadCounts | None = None,
    quantizable: bool = True,
) -> Linear:
    axes = {**outputs, **inputs} if outputs_first else {**inputs, **outputs}
    return Linear(
        weight=Tensor(tuple(axes), tuple(axes.values()), tuple(inputs), heads, quantizable),
        bias=Tensor(tuple(outputs), tuple(outputs.values()), (), heads) if bias else None,
        outputs_first=outputs_first,
        input_axes=tuple(inputs),
        output_axes=tuple(outputs),
    )


def has_outputs_first(weights: Weights) -> bool:
    nodes = jax.tree.leaves(weights, is_leaf=lambda node: isinstance(node, Linear))
    return any(isinstance(node, Linear) and node.outputs_first for node in nodes)


def _describe_layer(spec: ModelSpec, layer: LayerSpec, outputs_first: bool) -> LayerWeights:
    norm = _describe_norm(spec)
    return LayerWeights(
        attention_norm=norm if layer.mixer_norm else None,
        attention=layer.mixer.describe_weights(spec, outputs_first),
        feed_forward_norm=norm if layer.mlp_norm else None,
        feed_forward=layer.mlp.describe_weights(spec, outputs_first),
        attention_output_norm=norm if layer.output_norms else None,
        feed_forward_output_norm=norm if layer.output_norms else None,
        epilogue=layer.epilogue and layer.epilogue.describe_weights(spec, outputs_first),
    )


def _describe_norm(spec: ModelSpec) -> Tensor | LayerNorm:
    vector = Tensor.of(hidden=spec.hidden_size)
    return LayerNorm(replace(vector, dummy_value=1.0), vector) if spec.layer_norms else vector
