"""A user's function of each layer's output, and finding its mistakes before weights load."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.model.spec import HiddenStates, ModelSpec, TokenInputs
from jaxinfer.scoring.user_code import import_code, located
from jaxinfer.utils.errors import brief, first_line

_TRACED_TOKENS = 3


@dataclass(frozen=True, eq=False)  # A spec must be hashable, and the user's object need not be.
class _CheckedHook:
    function: Callable[..., Any]

    def __call__(self, layer: int, hidden: HiddenStates, tokens: TokenInputs) -> HiddenStates:
        with jax.named_scope("layer_hook"):
            result = self.function(layer, hidden, tokens)
        shape = getattr(result, "shape", None)
        if shape != hidden.shape:
            found = brief(result) if shape is None else f"the shape {list(shape)}"
            raise ValueError(f"it returned {found} for hidden states of {list(hidden.shape)}")
        return jnp.asarray(result, hidden.dtype)


def with_layer_hook(spec: ModelSpec, setting: str | Callable[..., Any]) -> ModelSpec:
    """`setting` is the function, or names it. It is traced for every layer."""
    if isinstance(setting, str):
        setting = import_code(located(setting, [Path.cwd()]))
    hook = _CheckedHook(setting)
    hidden = jax.ShapeDtypeStruct((_TRACED_TOKENS, spec.hidden_size), "float32")
    integers, flags = (jax.ShapeDtypeStruct((_TRACED_TOKENS,), kind) for kind in ("int32", "bool"))
    tokens: Any = integers, integers, flags, flags
    for layer in range(len(spec.layers)):
        try:
            jax.eval_shape(partial(hook, layer), hidden, TokenInputs(*tokens))
        except Exception as error:  # The user's code may raise anything.
            raise ValueError(
                f"layer_hook(layer, hidden, tokens) failed on layer {layer} "
                f"({type(error).__name__}: {first_line(error)})"
            ) from error
    return replace(spec, layer_hook=hook)
