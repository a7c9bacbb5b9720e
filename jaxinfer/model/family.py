"""What a file in `families/` says about its models: how they differ from a plain Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec, ModelSpec

HFConfig = Any  # A config object of transformers.

# From our name for an array to the ways that checkpoints store it. The first that a checkpoint has
# is taken, and a tuple names tensors that are joined in that order. A layer's names leave out
# "layers.N.". `{param}` stands for "weight" or "bias", and `{expert}` for each expert's number.
TensorNames = Mapping[str, list[str | tuple[str, ...]]]


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    tensor_names: TensorNames
    # It takes the config, the layer's index, and the attention and MLP that the config's common
    # keys describe, with no biases or norms of their own.
    make_layer: Callable[[HFConfig, int, Attention, GatedMLP], LayerSpec]
    # It sets what is not a layer's, such as a cap on the logits.
    adjust_model: Callable[[HFConfig, ModelSpec], ModelSpec] = lambda config, spec: spec
    has_window: bool = True  # If not, `sliding_window` is ignored, as transformers ignores it.
    has_partial_rope: bool = False
