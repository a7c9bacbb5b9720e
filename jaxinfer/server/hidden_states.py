"""Hidden states as fields of a choice."""

import numpy as np

from jaxinfer.outputs import CompletionOutput, LayerStates, RequestOutput
from jaxinfer.server.protocol import Json


class HiddenStates:
    """Collects a choice's states until a chunk takes them. The prompt's are sent once."""

    def __init__(self) -> None:
        self._unsent: dict[str, dict[str, list[object]]] = {}
        self._has_prompt = False

    def add(self, result: RequestOutput, sample: CompletionOutput) -> None:
        if result.prompt_hidden_states and not self._has_prompt:
            self._extend("prompt_hidden_states", result.prompt_hidden_states)
            self._has_prompt = True
        if sample.hidden_states:
            self._extend("hidden_states", sample.hidden_states)

    def take(self) -> Json:
        fields = self._unsent
        self._unsent = {}
        return fields

    def _extend(self, field: str, states: LayerStates) -> None:
        by_layer = self._unsent.setdefault(field, {})
        for layer, array in states.items():
            values = array.astype(object)
            values[~np.isfinite(array)] = None  # JSON has no NaN or infinity.
            by_layer.setdefault(str(layer), []).extend(values.tolist())
