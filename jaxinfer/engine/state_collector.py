"""Gathers the hidden states of a prompt or of an output, token by token, and pools them."""

from collections.abc import Mapping

import numpy as np

from jaxinfer.outputs import LayerStates


class StateCollector:
    """With pooling it holds one row, however many tokens there are."""

    def __init__(self, columns: Mapping[int, int], pooling: str | None) -> None:
        """`columns` has each layer's place in the arrays that `add` takes."""
        self.is_pooled = pooling is not None
        self._columns = columns
        self._pooling = pooling
        self.clear()

    def clear(self) -> None:
        self._blocks: list[np.ndarray] = []
        self._count = 0

    def add(self, states: np.ndarray) -> None:
        """Takes a [tokens, layers, hidden] array, and may keep it."""
        self._count += len(states)
        if self._pooling == "mean":
            total = (
                self._blocks[0] if self._blocks else np.zeros((1, *states.shape[1:]), np.float64)
            )
            for row in states:  # One order of adding gives the same bits for any chunks.
                total += row
            self._blocks = [total]
        elif self._pooling == "last":
            self._blocks = [states[-1:]]
        else:
            self._blocks.append(states)

    def take(self) -> LayerStates | None:
        """What has been added since the last call."""
        if not self._blocks:
            return None
        by_layer = {
            layer: np.concatenate([block[:, column] for block in self._blocks])
            for layer, column in self._columns.items()
        }
        if self.is_pooled:
            divisor = self._count if self._pooling == "mean" else 1
            by_layer = {layer: np.float32(rows[0] / divisor) for layer, rows in by_layer.items()}
        self.clear()
        return by_layer
