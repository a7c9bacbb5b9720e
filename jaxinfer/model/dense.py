"""The decoder's mixers over whole sequences, with no cache. Gradients flow through them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float

from jaxinfer.model.mixers.attention import Heads
from jaxinfer.model.mixers.delta_net import Channels
from pallas_kernels import AttentionOptions, DeltaInputs, delta_sequences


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
        return self.attention(queries, *attended, options, sinks), attended

    def attention(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        options: AttentionOptions,
        sinks: Float[Array, " heads"] | None,
        allowed: Bool[Array, "queries keys"] | bool = True,
    ) -> Heads:
        _, kv_heads, size = keys.shape
        keys, values = self._by_sequence((keys, values))
        grouped = queries.reshape(len(keys), self.length, kv_heads, -1, size)

        def matmul(subscripts: str, left: Array, right: Array) -> Array:
            return jnp.einsum(
                subscripts, left, right, precision="highest", preferred_element_type="float32"
            )

        scores = matmul("bqhgd,bkhd->bhgqk", grouped, keys) * options.scale
        if options.soft_cap is not None:
            scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
        distance = jnp.arange(self.length)[:, None] - jnp.arange(self.length)
        visible = (distance >= 0) & (distance < (options.window or self.length)) & allowed
        scores = jnp.where(visible, scores, -jnp.inf)
        weights = jax.nn.softmax(scores)
        if sinks is not None:  # The keys keep the share of the softmax that the sink leaves.
            lse = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
            weights *= jax.nn.sigmoid(lse - sinks.reshape(kv_heads, -1, 1, 1))
        output = matmul("bhgqk,bkhd->bqhgd", weights.astype(values.dtype), values)
        return output.reshape(*queries.shape[:2], -1)

    def recent_inputs(self, cache: None, x: Channels, count: int) -> tuple[list[Channels], None]:
        padded = jnp.pad(self._by_sequence(x), ((0, 0), (count - 1, 0), (0, 0), (0, 0)))
        return [padded[:, tap : tap + self.length].reshape(x.shape) for tap in range(count)], None

    def delta_rule(self, cache: None, inputs: DeltaInputs) -> tuple[Array, None]:
        return delta_sequences(self._by_sequence(inputs)).reshape(inputs.values.shape), None

    def _by_sequence(self, arrays: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(-1, self.length, *x.shape[1:]), arrays)
