"""A reference that needs no torch: jaxinfer's decoder in its simplest form."""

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
from jaxinfer.utils.rounding import round_up
from jaxinfer.verify.reference import ReferenceOutput, SparseMasks
from jaxinfer.verify.sketch import sketch
from pallas_kernels import BLOCK, AttentionOptions

LENGTH_MULTIPLE = 128  # Inputs are padded to this, so that few lengths are compiled.


@struct.dataclass
class _HeadByHead:
    """An attention context that saves memory by holding one head's scores at a time.

    In place of a layer's cache it takes the sparse mask, and returns the largest value it saw.
    """

    def attend(
        self, mask: Any, queries: Any, keys: Any, values: Any, options: AttentionOptions
    ) -> tuple[jax.Array, jax.Array]:
        length, num_heads, _ = queries.shape
        group_size = num_heads // keys.shape[1]

        def attend_one_head(head: jax.Array) -> jax.Array:
            kv_head = head // group_size
            qkv = queries[:, head, None], keys[:, kv_head, None], values[:, kv_head, None]
            allowed = None
            if mask is not None:
                blocks, prompt_length = mask
                is_output = jnp.arange(length)[:, None] >= prompt_length
                allowed = blocks[head].repeat(BLOCK, axis=0) | is_output
            output, _ = DenseContext(length).attend(allowed, *qkv, options)
            return output[:, 0]

        largest = jnp.abs(jnp.concatenate([queries, keys, values], axis=1)).max()
        return jax.lax.map(attend_one_head, jnp.arange(num_heads)).swapaxes(0, 1), largest


class PlainReference:
    """Runs the decoder with no pages, kernels, sharding or packed weights."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._device = jax.local_devices(backend="cpu")[0]
        (self._mesh,) = make_meshes([self._device], 1, 1)
        with plain_jax(), jax.default_device(self._device):
            spec, self._weights = checkpoint.load_in_float32(self._mesh)
        self._spec = dataclasses.replace(spec, dtype="float32")

    def __call__(self, token_ids: list[int], masks: SparseMasks | None) -> ReferenceOutput:
        spec = self._spec
        num_tokens = len(token_ids)
        length = round_up(num_tokens, LENGTH_MULTIPLE)
        caches: list[Any] = [None] * len(spec.layers)
        for layer, mask in enumerate(masks or ()):
            _, num_blocks, prompt_length = mask.shape
            padding = (0, 0), (0, length // BLOCK - num_blocks), (0, length - prompt_length)
            caches[layer] = np.pad(mask, padding), prompt_length
        layer_outputs = [
            LayerOutput("sketch", lambda output: sketch(np.asarray(output)[:num_tokens])),
            LayerOutput("largest", lambda output: np.abs(np.asarray(output)[:num_tokens]).max()),
        ]
        with plain_jax(), jax.default_device(self._device):
            padded = jnp.array(token_ids + token_ids[-1:] * (length - num_tokens))
            inputs = TokenInputs(padded, jnp.arange(length), spec.extends_rope(num_tokens))
            contexts = dict.fromkeys(spec.windows, _HeadByHead())
            hidden, largest_in_heads, found = decoder.forward(
                spec, self._mesh, self._weights, inputs, contexts, caches, layer_outputs
            )
            logits = np.asarray(decoder.logits(spec, decoder.head_of(self._weights), hidden))
        sketches = np.stack(found["sketch"])
        return ReferenceOutput(
            logits[:num_tokens], sketches, np.max(largest_in_heads), np.max(found["largest"])
        )
