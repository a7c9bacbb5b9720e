"""The decoder's mixers over whole sequences, with no cache. Gradients flow through them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float

from jaxinfer.model.mixers.attention import Heads
from jaxinfer.model.mixers.delta_net import Channels
from jaxinfer.utils.rounding import cdiv
from pallas_kernels import AttentionOptions, DeltaInputs, delta_sequences

QUERY_BLOCK = 128


class KeysAndValues(NamedTuple):
    """What stands for a layer's cache afterwards, since a later layer may read it."""

    keys: Heads
    values: Heads

    @classmethod
    def to_attend(
        cls, cache: Any, keys: Heads | None, values: Heads | None, options: AttentionOptions
    ) -> "KeysAndValues":
        if keys is None:
            return cls(*cache)
        return cls(keys, keys[..., : options.value_size] if values is None else values)


@struct.dataclass
class DenseContext:
    """The tokens are sequences of one length, laid end to end."""

    length: int = struct.field(pytree_node=False)

    def attend(
        self,
        cache: KeysAndValues | None,
        queries: Heads,
        keys: Heads | None,
        values: Heads | None,
        options: AttentionOptions,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Heads, KeysAndValues]:
        attended = KeysAndValues.to_attend(cache, keys, values, options)
        attention = self.attention if self.length <= QUERY_BLOCK else self._attention_by_block
        return attention(queries, *attended, options, sinks), attended

    def attention(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        options: AttentionOptions,
        sinks: Float[Array, " heads"] | None,
        allowed: Bool[Array, "queries keys"] | bool = True,
    ) -> Heads:
        """Builds all length x length scores at once."""
        positions = jnp.arange(self.length)
        visible = _visible(positions, positions, options.window) & allowed
        keys, values = self._by_sequence((keys, values))
        output = _attend(self._by_sequence(queries), keys, values, visible, options, sinks)
        return output.reshape(*queries.shape[:2], -1)

    def _attention_by_block(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        options: AttentionOptions,
        sinks: Float[Array, " heads"] | None,
    ) -> Heads:
        """Holds the scores of one block of queries at a time, in the backward pass too."""
        positions = split_into_blocks(jnp.arange(self.length), QUERY_BLOCK)
        query_blocks = split_into_blocks(self._by_sequence(queries).swapaxes(0, 1), QUERY_BLOCK)
        num_keys = min(self.length, (options.window or self.length) + positions.shape[1] - 1)
        # The gradient of keys and values is a sum over the blocks, which 16 bits would spoil.
        in_float32 = [self._by_sequence(heads).astype(jnp.float32) for heads in (keys, values)]

        @jax.checkpoint
        def attend_block(block: tuple[Array, Array]) -> Array:
            block_queries, query_positions = block
            first_key = jnp.maximum(query_positions[-1] + 1 - num_keys, 0)
            near_keys, near_values = (
                jax.lax.dynamic_slice_in_dim(heads, first_key, num_keys, axis=1).astype(keys.dtype)
                for heads in in_float32
            )
            visible = _visible(query_positions, first_key + jnp.arange(num_keys), options.window)
            by_sequence = block_queries.swapaxes(0, 1)
            return _attend(by_sequence, near_keys, near_values, visible, options, sinks)

        output = jax.lax.map(attend_block, (query_blocks, positions)).swapaxes(0, 1)
        output = output.reshape(len(output), positions.size, -1)[:, : self.length]
        return output.reshape(*queries.shape[:2], -1)

    def recent_inputs(self, cache: None, x: Channels, count: int) -> tuple[list[Channels], None]:
        padded = jnp.pad(self._by_sequence(x), ((0, 0), (count - 1, 0), (0, 0), (0, 0)))
        return [padded[:, tap : tap + self.length].reshape(x.shape) for tap in range(count)], None

    def delta_rule(self, cache: None, inputs: DeltaInputs) -> tuple[Array, None]:
        return delta_sequences(self._by_sequence(inputs)).reshape(inputs.values.shape), None

    def _by_sequence(self, arrays: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(-1, self.length, *x.shape[1:]), arrays)


def split_into_blocks(x: Array, max_size: int) -> Array:
    """Splits the first axis into blocks of one size. Copies of the last row fill the last block."""
    num_blocks = cdiv(len(x), max_size)
    padding = [(0, -len(x) % num_blocks)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, mode="edge").reshape(num_blocks, -1, *x.shape[1:])


def _visible(
    query_positions: Array, key_positions: Array, window: int | None
) -> Bool[Array, "queries keys"]:
    distance = query_positions[:, None] - key_positions
    return (distance >= 0) & (distance < window) if window else distance >= 0


def _attend(
    queries: Float[Array, "batch queries heads size"],
    keys: Float[Array, "batch keys kv_heads size"],
    values: Float[Array, "batch keys kv_heads value_size"],
    visible: Bool[Array, "queries keys"],
    options: AttentionOptions,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "batch queries kv_heads group value_size"]:
    kv_heads, size = keys.shape[2:]
    grouped = queries.reshape(*queries.shape[:2], kv_heads, -1, size)

    def matmul(subscripts: str, left: Array, right: Array) -> Array:
        return jnp.einsum(
            subscripts, left, right, precision="highest", preferred_element_type="float32"
        )

    scores = matmul("bqhgd,bkhd->bhgqk", grouped, keys) * options.scale
    if options.soft_cap is not None:
        scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
    scores = jnp.where(visible, scores, -jnp.inf)
    weights = jax.nn.softmax(scores)
    if sinks is not None:  # The keys keep the share of the softmax that the sink leaves.
        lse = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        weights *= jax.nn.sigmoid(lse - sinks.reshape(kv_heads, -1, 1, 1))
    return matmul("bhgqk,bkhd->bqhgd", weights.astype(values.dtype), values)
