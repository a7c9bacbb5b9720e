"""What a file in `families/` says about its models: how they differ from a plain Llama."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec, ModelSpec

HFConfig = Any  # A config object of transformers.
NOT_OURS = -1  # It marks a stored row that belongs to another weight.


@dataclass(frozen=True)
class Rearranged:
    """Stored tensors that are not simply joined, row after row, as [outputs, inputs]."""

    names: tuple[str, ...]
    # It takes the indices of our weight's outputs, shaped as its output axes are. For each stored
    # tensor it returns the indices that the tensor holds, in the order of its rows.
    rows: Callable[[np.ndarray], Sequence[np.ndarray]] | None = None
    inputs_first: bool = False  # Whether an unquantized matrix is stored as [inputs, outputs].


# The ways in which checkpoints store an array. The first that a checkpoint has is taken, and a
# tuple names tensors that are joined in that order. A layer's names leave out "layers.N.".
# `{param}` stands for "weight" or "bias", and `{expert}` for each expert's number.
Ways = Sequence[str | tuple[str, ...] | Rearranged]
# From our name for an array to its ways, or to a function that finds them from the layer's spec.
TensorNames = Mapping[str, Ways | Callable[[Any], Ways]]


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
    # For a layer's index, it gives those of Llama's keys that the config lacks or spells otherwise.
    common_keys: Callable[[HFConfig, int], dict[str, Any]] = lambda config, index: {}
    own_layer_types: tuple[str, ...] = ()  # `make_layer` knows these values in `layer_types`.
    wrappers: tuple[str, ...] = ()  # Multimodal types, whose `text_config` may be of this family.
    layer_prefix: str = "layers"  # What stands before a layer's index in the stored names.
    # Regular expressions for the start of stored names that the model is known not to use.
    unused_tensors: Callable[[ModelSpec], list[str]] = lambda spec: []
    default_dtype: str = "float32"  # It is the dtype of a checkpoint whose config names none.
    needs_float32: bool = False  # Whether `dtype="auto"` is float32, whatever the config names.
    config_class: Any = None  # It is needed if transformers does not know `model_type`.
    mtp_head: "Family | None" = None  # The multi-token prediction head that its checkpoints have.


def require_setting(config: HFConfig, key: str, *implemented: Any) -> None:
    """Refuses a setting that transformers ignores, though the model's own code would obey it."""
    value = getattr(config, key, None)
    if value is not None and value not in implemented:
        known = " or ".join(map(repr, implemented))
        raise ValueError(f"config.json: {key} {value!r} is not supported here, only {known}")
