"""The fixed ranges of keys that batch-invariant attention sums one at a time.

A segment's boundaries depend only on positions, so any batch can split a tile at any of them.
Everything here counts in key blocks, and works both in XLA and inside a kernel.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.gpu.tuning import Tuning
from pallas_kernels.utils import cdiv


class Segments(NamedTuple):
    """Segments have `first_length` blocks, and twice as many from each of `doublings` on."""

    first_length: int
    doublings: tuple[int, ...]  # Each is a multiple of the length that starts there.

    @classmethod
    def from_tuning(cls, tuning: Tuning, block_keys: int, window: int | None) -> "Segments":
        length = cdiv(tuning.segment_keys, block_keys)
        if window is not None:
            # A query's work stops growing at the window, so the segments do too.
            return cls(length << sum(window > start for start in tuning.segment_doublings), ())
        doublings = []
        for count, position in enumerate(tuning.segment_doublings, start=1):
            doubled = length << count
            doublings.append(cdiv(position, doubled * block_keys) * doubled)
        return cls(length, tuple(doublings))

    def max_touched(self, num_blocks: int) -> int:
        """Return the most segments that a run of this many blocks can touch."""
        count = 1
        for stage, start in enumerate((0, *self.doublings)):
            end = min([num_blocks, *self.doublings[stage:]])
            count += cdiv(max(end - start, 0), self.first_length << stage)
        return count

    def length_at(self, block: Array) -> Array:
        length = jnp.int32(self.first_length)
        for count, start in enumerate(self.doublings, start=1):
            length = jnp.where(block >= start, self.first_length << count, length)
        return length

    def start_of(self, block: Array) -> Array:
        return block - lax.rem(block, self.length_at(block))

    def end_of(self, block: Array) -> Array:
        return self.start_of(block) + self.length_at(block)

    def num_touched(self, begin: Array, end: Array) -> Array:
        """Return how many segments the blocks from `begin` up to `end` touch."""
        return jnp.where(end > begin, self._index_of(end - 1) - self._index_of(begin) + 1, 0)

    def max_splits(self, first_block: Array, num_blocks: Array) -> Array:
        """Return the most splits for which `split_start` leaves none empty."""
        return cdiv(num_blocks, self.length_at(first_block + num_blocks - 1))

    def split_start(
        self, first_block: Array, num_blocks: Array, splits: Array, split: Array | int
    ) -> Array:
        """Return where a split starts, counted from `first_block`: an even cut, moved back."""
        longest = self.length_at(first_block + num_blocks - 1)
        even = jnp.maximum(lax.div(num_blocks * split, splits), longest * split)
        start = jnp.maximum(self.start_of(first_block + even) - first_block, 0)
        return jnp.where(split < splits, start, num_blocks)

    def _index_of(self, block: Array) -> Array:
        index = jnp.int32(0)
        for stage, start in enumerate((0, *self.doublings)):
            end = self.doublings[stage] if stage < len(self.doublings) else block
            index += lax.div(
                jnp.maximum(jnp.minimum(block, end) - start, 0), self.first_length << stage
            )
        return index
