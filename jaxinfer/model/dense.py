"""The decoder's attention over whole sequences, with no cache. Gradients flow through it."""

import jax
import jax.numpy as jnp
from flax import struct

from jaxinfer.model.mixers.attention import Heads
from pallas_kernels import AttentionOptions


@struct.dataclass
class DenseContext:
    """The tokens are sequences of one length, laid end to end.

    In place of a cache, a layer may have a [queries, keys] mask that hides more.
    """

    length: int = struct.field(pytree_node=False)

    def attend(
        self,
        cache: jax.Array | None,
        queries: Heads,
        keys: Heads,
        values: Heads,
        options: AttentionOptions,
    ) -> tuple[Heads, jax.Array | None]:
        _, kv_heads, size = keys.shape
        keys, values = (x.reshape(-1, self.length, kv_heads, size) for x in (keys, values))
        grouped = queries.reshape(len(keys), self.length, kv_heads, -1, size)

        def matmul(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
            return jnp.einsum(
                subscripts, left, right, precision="highest", preferred_element_type="float32"
            )

        scores = matmul("bqhgd,bkhd->bhgqk", grouped, keys) * options.scale
        if options.soft_cap is not None:
            scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
        distance = jnp.arange(self.length)[:, None] - jnp.arange(self.length)
        visible = (distance >= 0) & (distance < (options.window or self.length))
        if cache is not None:
            visible &= cache
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(values.dtype)
        return matmul("bhgqk,bkhd->bqhgd", weights, values).reshape(queries.shape), cache
