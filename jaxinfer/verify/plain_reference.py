"""Our own decoder with no pages, kernels, sharding or packed weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.model import decoder
from jaxinfer.model.decoder import LayerOutput
from jaxinfer.model.dense import DenseContext
from jaxinfer.model.spec import TokenInputs
from jaxinfer.runner.devices import make_meshes, plain_jax
from jaxinfer.verify.reference import Expected
from jaxinfer.verify.sketch import sketch
from jaxinfer.verify.subject import SparseMasks
from pallas_kernels import BLOCK, AttentionOptions

LENGTH_MULTIPLE = 128  # so that few lengths are compiled


@struct.dataclass
class _HeadByHead:
    """Holds one head's scores at a time. It takes a mask as a layer's cache, and leaves the
    largest value that it saw."""

    def attend(
        self, mask: Any, queries: Any, keys: Any, values: Any, options: AttentionOptions
    ) -> tuple[jax.Array, jax.Array]:
        (length, heads, _), kv_heads = queries.shape, keys.shape[1]

        def one(head: jax.Array) -> jax.Array:
            kv = head // (heads // kv_heads)
            own = queries[:, head, None], keys[:, kv, None], values[:, kv, None]
            allowed = None
            if mask is not None:
                blocks, prompt_length = mask
                is_output = jnp.arange(length)[:, None] >= prompt_length
                allowed = blocks[head].repeat(BLOCK, axis=0) | is_output
            return DenseContext(length).attend(allowed, *own, options)[0][:, 0]

        largest = jnp.abs(jnp.concatenate([queries, keys, values], axis=1)).max()
        return jax.lax.map(one, jnp.arange(heads)).swapaxes(0, 1), largest


class PlainReference:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._device = jax.local_devices(backend="cpu")[0]
        (self._mesh,) = make_meshes([self._device], 1, 1)
        with plain_jax(), jax.default_device(self._device):
            spec, self._weights = checkpoint.load_in_float32(self._mesh)
        self._spec = dataclasses.replace(spec, dtype="float32")

    def __call__(self, tokens: list[int], masks: SparseMasks | None) -> Expected:
        spec, count = self._spec, len(tokens)
        length = count + -count % LENGTH_MULTIPLE
        caches: list[Any] = [None] * len(spec.layers)
        for layer, mask in enumerate(masks or ()):
            _, blocks, keys = mask.shape
            caches[layer] = (
                np.pad(mask, ((0, 0), (0, length // BLOCK - blocks), (0, length - keys))),
                keys,
            )
        layer_outputs = [
            LayerOutput("sketch", lambda output: sketch(np.asarray(output)[:count])),
            LayerOutput("largest", lambda output: np.abs(np.asarray(output)[:count]).max()),
        ]
        with plain_jax(), jax.default_device(self._device):
            padded = jnp.array(tokens + tokens[-1:] * (length - count))
            inputs = TokenInputs(padded, jnp.arange(length), spec.extends_rope(count))
            contexts = dict.fromkeys(spec.windows, _HeadByHead())
            hidden, largest_in_heads, found = decoder.forward(
                spec, self._mesh, self._weights, inputs, contexts, caches, layer_outputs
            )
            logits = np.asarray(decoder.logits(spec, decoder.head_of(self._weights), hidden))
        sketches = np.stack(found["sketch"])
        return Expected(
            logits[:count], sketches, np.max(largest_in_heads), np.max(found["largest"])
        )
