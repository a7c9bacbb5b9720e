"""What a pattern is given, and what it returns."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import BLOCK, AttentionOptions, attention_scores, is_visible


@dataclass(frozen=True)
class Head:
    """One query head of one layer, over one segment of a prompt.

    The arrays come after RoPE, have fixed shapes, and are zero where there is no token in sight.
    """

    queries: Float[Array, "segment size"]  # from position `start`
    keys: Float[Array, "keys size"]  # from position 0
    start: Int[Array, ""]
    end: Int[Array, ""]  # one past the segment's last position
    layer: Int[Array, ""]
    index: Int[Array, ""]  # among all of the layer's query heads
    _options: AttentionOptions

    @property
    def query_blocks(self) -> Int[Array, "query_blocks 1"]:
        """The numbers of the segment's blocks, counted from position 0."""
        return self.start // BLOCK + jnp.arange(len(self.queries) // BLOCK)[:, None]

    @property
    def key_blocks(self) -> Int[Array, " key_blocks"]:
        return jnp.arange(len(self.keys) // BLOCK)

    def scores(self, queries: Array, keys: Array) -> Float[Array, "queries keys"]:
        """The model's own, scaled and capped, before any mask."""
        return attention_scores(queries, keys, self._options)

    def sees(self, query_positions: Array, key_positions: Array) -> Bool[Array, "queries keys"]:
        """Dense attention's mask: causal, and within the layer's window."""
        return is_visible(query_positions[:, None] - key_positions, self._options.window)


class Selection(NamedTuple):
    """Each block of queries also attends its own keys, and never a key that it cannot see."""

    blocks: Bool[Array, "query_blocks key_blocks"]  # or any shape that broadcasts to it
    columns: Int[Array, " columns"] | None = None  # positions; negative ones are padding
    column_mask: Bool[Array, "query_blocks columns"] | None = None  # by default, all see all
