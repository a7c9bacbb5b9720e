"""A reference that needs no torch: jaxinfer's decoder in its simplest form."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.model import decoder
from jaxinfer.model.cache import STATE_POOL, Pool
from jaxinfer.model.decoder import LayerOutput
from jaxinfer.model.dense import DenseContext, KeysAndValues
from jaxinfer.model.spec import TokenInputs
from jaxinfer.runner.devices import make_meshes, plain_jax
from jaxinfer.utils.rounding import round_up
from jaxinfer.verify.reference import ReferenceOutput, SparseMasks
from jaxinfer.verify.sketch import sketch
from pallas_kernels import BLOCK, AttentionOptions

LENGTH_MULTIPLE = 128  # Inputs are padded to this, so that few lengths are compiled.


class _Seen(NamedTuple):
    largest: jax.Array  # Of the queries, keys and values.
    attended: KeysAndValues | None


@struct.dataclass
class _HeadByHead:
    """An attention context that saves memory by holding one head's scores at a time.

    In place of a layer's cache it takes the sparse mask, and returns what it saw.
    """

    keeps_keys: bool = struct.field(pytree_node=False)  # A later layer may read them.

    def attend(
        self,
        cache: Any,
        queries: Any,
        keys: Any,
        values: Any,
        options: AttentionOptions,
        sinks: Any = None,
    ) -> tuple[jax.Array, _Seen]:
        mask, shared = (None, cache.attended) if keys is None else (cache, None)
        attended = KeysAndValues.to_attend(shared, keys, values, options)
        length, num_heads, _ = queries.shape
        group_size = num_heads // attended.keys.shape[1]

        def attend_one_head(head: jax.Array) -> jax.Array:
            own_keys, own_values = (heads[:, head // group_size, None] for heads in attended)
            qkv = queries[:, head, None], own_keys, own_values
            allowed = True
            if mask is not None:
                blocks, prompt_length = mask
                is_output = jnp.arange(length)[:, None] >= prompt_length
                allowed = blocks[head].repeat(BLOCK, axis=0) | is_output
            sink = None if sinks is None else sinks[head, None]
            return DenseContext(length).attention(*qkv, options, sink, allowed)[:, 0]

        largest = jnp.stack([jnp.abs(heads).max() for heads in (queries, *attended)]).max()
        output = jax.lax.map(attend_one_head, jnp.arange(num_heads)).swapaxes(0, 1)
        return output, _Seen(largest, attended if self.keeps_keys else None)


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
            contexts: dict[Pool, Any] = dict.fromkeys(spec.pools, self._attention_context())
            contexts[STATE_POOL] = DenseContext(length)
            hidden, seen, found = decoder.forward(
                spec, self._mesh, self._weights, inputs, contexts, caches, layer_outputs
            )
            logits = np.asarray(decoder.logits(spec, decoder.head_of(self._weights), hidden))
        largest_in_heads = [layer.largest for layer in seen if layer]
        sketches = np.stack(found["sketch"])
        return ReferenceOutput(
            logits[:num_tokens], sketches, np.max(largest_in_heads), np.max(found["largest"])
        )

    def _attention_context(self) -> Any:
        return _HeadByHead(any(cache.owner is not None for cache in self._spec.paged_caches))
