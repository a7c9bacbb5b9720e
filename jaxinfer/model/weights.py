"""The parameter tree, and the logical axes of each of its arrays."""

from dataclasses import dataclass
from typing import Any

from flax import struct

from jaxinfer.model.spec import LayerSpec, ModelSpec

# An array in a model's weights; a `Tensor` in the tree that describes them.
Leaf = Any


@struct.dataclass
class Linear:
    weight: Leaf  # input axes, then output axes; or a `PackedWeight` that stands for them
    bias: Leaf | None = None
    # An array with the output axes first, which XLA on a CPU multiplies by a few rows faster.
    outputs_first: bool = struct.field(pytree_node=False, default=False)


@struct.dataclass
class Attention:
    qkv: Linear
    output: Linear
    query_norm: Leaf | None = None
    key_norm: Leaf | None = None


@struct.dataclass
class FeedForward:
    """With a router, `gate_up` and `down` have a leading axis of experts."""

    gate_up: Linear
    down: Linear
    router: Linear | None = None


@struct.dataclass
class Layer:
    attention_norm: Leaf
    attention: Attention
    feed_forward_norm: Leaf
    feed_forward: FeedForward
    attention_output_norm: Leaf | None = None
    feed_forward_output_norm: Leaf | None = None


@struct.dataclass
class Weights:
    embedding: Leaf
    layers: tuple[Layer, ...]
    final_norm: Leaf
    head: Leaf | None = None  # None when tied to the embedding


@dataclass(frozen=True)
class Tensor:
    axes: tuple[str, ...]
    shape: tuple[int, ...]


def describe_weights(spec: ModelSpec, outputs_first: bool = False) -> Weights:
    """The weights as one device holds them: a tree of `Tensor`."""
    table = Tensor(("vocab", "width"), (spec.vocab_size, spec.width))
    return Weights(
        embedding=table,
        layers=tuple(_describe_layer(spec, layer, outputs_first) for layer in spec.layers),
        final_norm=Tensor(("width",), (spec.width,)),
        head=None if spec.tied_head else table,
    )


def _describe_layer(spec: ModelSpec, layer: LayerSpec, outputs_first: bool) -> Layer:
    routing = layer.routing
    sizes = {
        "width": spec.width,
        "heads": spec.heads,
        "qkv_heads": spec.heads + 2 * spec.kv_heads,  # all query heads, then keys, then values
        "head_size": spec.head_size,
        "gate_up": 2,
        "hidden": routing.hidden if routing else spec.hidden,
        "experts": routing.experts if routing else 0,
    }

    def tensor(axes: str, present: bool = True) -> Tensor | None:
        names = tuple(axes.split())
        return Tensor(names, tuple(sizes[name] for name in names)) if present else None

    def linear(inputs: str, outputs: str, bias: bool = False) -> Linear:
        flipped = outputs_first and "experts" not in inputs
        axes = f"{outputs} {inputs}" if flipped else f"{inputs} {outputs}"
        return Linear(tensor(axes), tensor(outputs, bias), flipped)

    each = "experts" if routing else ""
    return Layer(
        attention_norm=tensor("width"),
        attention=Attention(
            qkv=linear("width", "qkv_heads head_size", spec.qkv_bias),
            output=linear("heads head_size", "width", spec.output_bias),
            query_norm=tensor("head_size", spec.qk_norms),
            key_norm=tensor("head_size", spec.qk_norms),
        ),
        feed_forward_norm=tensor("width"),
        feed_forward=FeedForward(
            gate_up=linear(f"{each} width", "gate_up hidden", spec.feed_forward_bias),
            down=linear(f"{each} hidden", "width", spec.feed_forward_bias),
            router=linear("width", "experts") if routing else None,
        ),
        attention_output_norm=tensor("width", spec.output_norms),
        feed_forward_output_norm=tensor("width", spec.output_norms),
    )
