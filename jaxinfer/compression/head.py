"""What a scoring function is given."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import MASKED, AttentionOptions, attention_scores


@dataclass(frozen=True)
class CachedHead:
    """One KV head of one layer, with the tokens that it holds in the order of their positions.

    The arrays come after RoPE, are float32, and have fixed shapes. Keys and values are zero from
    `length` on.
    """

    keys: Float[Array, "capacity head_size"]
    values: Float[Array, "capacity head_size"]
    queries: Float[Array, "group window head_size"]  # Those of the last `window` tokens.
    length: Int[Array, ""]
    layer: Int[Array, ""]
    index: Int[Array, ""]  # The head's number among all of the layer's KV heads.
    _options: AttentionOptions

    @property
    def places(self) -> Int[Array, " capacity"]:
        """Until a first cut, these are also the keys' positions."""
        return jnp.arange(len(self.keys))

    def attention(self) -> Float[Array, "group window capacity"]:
        """Returns the probabilities with which the window's queries attend each key."""
        group_size, window, head_size = self.queries.shape
        scores = attention_scores(self.queries.reshape(-1, head_size), self.keys, self._options)
        query_places = self.length - window + jnp.arange(window)[:, None]
        scores = scores.reshape(group_size, window, len(self.keys))
        return jax.nn.softmax(jnp.where(self.places <= query_places, scores, MASKED), axis=2)
