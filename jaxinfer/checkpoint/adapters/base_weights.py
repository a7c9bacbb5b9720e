"""The base model's weights on the host, which DoRA's norms and adapted embeddings need."""

from functools import cached_property

import numpy as np

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.quantized.dequantize import dequantize
from jaxinfer.checkpoint.quantized.packing import QuantizedSource
from jaxinfer.checkpoint.sources import WeightSources
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor


class BaseWeights:
    """They are read from the checkpoint, one at a time, and only for adapters that need them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.family = checkpoint.family
        self.updated: set[str] = set()  # The engine has other values for these.

    @property
    def spec(self) -> ModelSpec:
        """It knows whether the head is really tied."""
        return self._sources.spec

    def read(self, name: str, tensor: Tensor) -> np.ndarray:
        """In float32, with the axes that `tensor` has."""
        if self._checkpoint.is_dummy or name in self.updated:
            now = "dummy weights" if self._checkpoint.is_dummy else "weights from update_weights"
            raise ValueError(
                "DoRA and adapted embeddings or heads are computed from the checkpoint's weights, "
                f"and this engine has {now}"
            )
        self._checkpoint.require_unchanged()
        if packed := self._packed(name):
            return dequantize(packed, tensor)
        source = self._sources.by_name[name]
        order = [source.axes.index(axis) for axis in tensor.axes]
        return np.asarray(source.read(), np.float32).transpose(order)

    def unit_order(self, name: str) -> np.ndarray | None:
        """The order of an MLP's units in this weight, if act-order has changed it."""
        mlp = name.rsplit(".", 2)[0]
        down = self._packed(f"{mlp}.down.weight")
        return down.unit_order()[0] if down and down.unit_order else None

    def _packed(self, name: str) -> QuantizedSource | None:
        source = self._sources.quantized.get(name)
        return source if isinstance(source, QuantizedSource) else None

    @cached_property
    def _sources(self) -> WeightSources:
        checkpoint = self._checkpoint
        return WeightSources(checkpoint.spec, {}) if checkpoint.is_dummy else checkpoint.sources()
