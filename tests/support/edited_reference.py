"""The plain forward pass, with a request's adapter, its steering and the KV cache methods."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
from flax import struct

from jaxinfer.checkpoint.adapters.targets import find_targets
from jaxinfer.checkpoint.sources import dotted_path
from jaxinfer.verify.plain_reference import PlainReference, _Seen
from pallas_kernels import BLOCK


@struct.dataclass
class _InNumPy:
    reference: "EditedReference" = struct.field(pytree_node=False)

    def attend(self, mask, queries, keys, values, options, sinks=None):
        like = jax.ShapeDtypeStruct(queries.shape, "float32")
        attend = partial(self.reference.attend, options)
        return jax.pure_callback(attend, like, mask, queries, keys, values), _Seen(0.0, None)


class EditedReference(PlainReference):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self._targets = find_targets(self._spec, checkpoint.family)
        self._base = self._weights
        self._own_hook = self._spec.layer_hook
        self._spec = replace(self._spec, layer_hook=self._hook)
        self.edit(None, [])
        self.methods = None

    def edit(self, adapter, steering):
        """It holds for the following passes, each of which leaves `layer_outputs`."""
        self._weights = self._merged(adapter) if adapter else self._base
        self._steering = steering

    def __call__(self, token_ids, masks):
        self._num_tokens = len(token_ids)
        self._layers = iter(range(len(self._spec.layers)))
        return super().__call__(token_ids, masks)

    def attend(self, options, mask, *qkv):
        length = self._num_tokens
        allowed = True
        if mask is not None:
            blocks, context_length = map(np.asarray, mask)
            allowed = blocks.repeat(BLOCK, axis=1)[:, :length, :length]
            allowed = allowed | (np.arange(length)[:, None] >= context_length)
        by_head = (np.asarray(array)[:length].swapaxes(0, 1) for array in qkv)
        settings = options.scale, options.window, options.soft_cap, allowed
        output = self.methods.attend(next(self._layers), *by_head, *settings).swapaxes(0, 1)
        return np.pad(np.float32(output), ((0, len(qkv[0]) - length), (0, 0), (0, 0)))

    def _attention_context(self):
        return _InNumPy(self) if self.methods else super()._attention_context()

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
