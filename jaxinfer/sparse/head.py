"""What a pattern is given, and what it returns."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import BLOCK, AttentionOptions, attention_scores, is_visible


@dataclass(frozen=True)
class Head:
    """One query head of one layer, over one segment of a prompt.

    The arrays come after RoPE, and have fixed shapes. They are zero past the segment's end, and
    keys are also zero where no query's window reaches them.
    """

    queries: Float[Array, "segment head_size"]  # Row 0 is at position `start`.
    keys: Float[Array, "keys head_size"]  # Row 0 is at position 0.
    start: Int[Array, ""]
    end: Int[Array, ""]  # One past the segment's last position.
    layer: Int[Array, ""]
    index: Int[Array, ""]  # The head's number among all of the layer's query heads.
    _options: AttentionOptions
    context_length: Int[Array, ""]  # The prompt's last segment ends here.

    @property
    def query_blocks(self) -> Int[Array, "query_blocks 1"]:
        """The numbers of the segment's blocks, counted from position 0."""
        return self.start // BLOCK + jnp.arange(len(self.queries) // BLOCK)[:, None]

    @property
    def key_blocks(self) -> Int[Array, " key_blocks"]:
        return jnp.arange(len(self.keys) // BLOCK)

    def scores(self, queries: Array, keys: Array) -> Float[Array, "queries keys"]:
        """Returns the model's attention scores, scaled and soft-capped, before any mask."""
        return attention_scores(queries, keys, self._options)

    def sees(self, query_positions: Array, key_positions: Array) -> Bool[Array, "queries keys"]:
        """Returns dense attention's mask: causal, and within the layer's window."""
        return is_visible(query_positions[:, None] - key_positions, self._options.window)


class Selection(NamedTuple):
    """The key blocks, and the single keys (columns), that each block of queries attends.

    Whatever is selected, a block of queries also attends its own block of keys, and the causal
    mask and the layer's window still apply.
    """

    blocks: Bool[Array, "query_blocks key_blocks"]  # Or any shape that broadcasts to this.
    columns: Int[Array, " columns"] | None = None  # Keys' positions. Negative ones are padding.
    # This says which query blocks attend each column. By default, all of them do.
    column_mask: Bool[Array, "query_blocks columns"] | None = None
