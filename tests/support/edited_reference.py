"""The plain forward pass, with a request's adapter merged into it and its steering added."""

from dataclasses import replace

import jax
import numpy as np

from jaxinfer.checkpoint.adapters.targets import find_targets
from jaxinfer.checkpoint.sources import dotted_path
from jaxinfer.verify.plain_reference import PlainReference


class EditedReference(PlainReference):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self._targets = find_targets(self._spec, checkpoint.family)
        self._base = self._weights
        self._own_hook = self._spec.layer_hook
        self._spec = replace(self._spec, layer_hook=self._hook)
        self.edit(None, [])

    def edit(self, adapter, steering):
        """It holds for the following passes, each of which leaves `layer_outputs`."""
        self._weights = self._merged(adapter) if adapter else self._base
        self._steering = steering

    def _hook(self, layer, hidden, tokens):
        if layer == 0:
            self.layer_outputs = []
        hidden = self._own_hook(layer, hidden, tokens) if self._own_hook else hidden
        for own in self._steering:
            if own.layer == layer:
                hidden += own.scale * np.float32(own.vector)
        self.layer_outputs.append(np.asarray(hidden))
        return hidden

    def _merged(self, adapter):
        def merge(path, weight):
            name = dotted_path(path).removesuffix(".weight")
            if not (update := adapter.linears.get(name)):
                return weight
            a_by_output = update.a[self._targets[name].part_of_output]
            change = np.einsum("or,ori->io", update.b, a_by_output)
            merged = (np.reshape(weight, change.shape) + change) * (1 + update.gain)
            return jax.numpy.asarray(merged.reshape(weight.shape))

        merged = jax.tree.map_with_path(merge, self._base)
        return merged if adapter.head is None else replace(merged, head=adapter.head)
