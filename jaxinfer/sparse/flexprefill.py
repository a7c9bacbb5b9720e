"""FlexPrefill: each head chooses between two patterns, and keeps a share of its attention's mass.

A head whose attention can be predicted from the means of blocks is query-aware, and selects blocks
by that estimate. Any other head selects blocks of columns and of diagonals by its last queries.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.scipy.special import rel_entr
from jaxtyping import Array, Bool, Float

from jaxinfer.sampling.cutoff import cutoff, smallest
from jaxinfer.sparse.head import Head, Selection
from jaxinfer.utils.rounding import cdiv
from pallas_kernels import BLOCK, LAST_QUERIES, MASKED, LineMasses

FLEX_BLOCK = 128


@dataclass(frozen=True)
class FlexPrefill:
    """A `Selector`."""

    gamma: float  # The share of the mass to keep.
    tau: float  # A head is query-aware if its estimate is nearer to the truth than this.
    min_budget: int  # Every head gets so many tokens of columns, and as many of diagonals.
    needs_line_masses = True

    def __call__(self, head: Head, budget: Array, masses: LineMasses | None) -> Selection:
        assert masses is not None
        lines = jnp.stack(masses) / masses.columns.sum()
        lines = jnp.pad(lines, ((0, 0), (0, max(0, len(head.keys) - lines.shape[1]))))
        lines = lines[:, : len(head.keys)]
        line_blocks = lines.reshape(2, -1, FLEX_BLOCK).sum(axis=2)
        key_means = _block_means(head.keys, head.end)
        estimate = _estimate_for_last_queries(head, key_means)
        is_query_aware = _jensen_shannon_distance(estimate, line_blocks[0]) < self.tau

        least = max(1, cdiv(self.min_budget, FLEX_BLOCK))
        counts = self._covering(lines).sum(axis=1) // FLEX_BLOCK + 1
        counts = jnp.where(is_query_aware, least, jnp.maximum(counts, least))
        key_block = jnp.arange(len(key_means))
        is_column, is_diagonal = smallest(jnp.where(key_block == 0, 0, 1 / line_blocks), counts)
        query_block = head.query_blocks[:: FLEX_BLOCK // BLOCK] // (FLEX_BLOCK // BLOCK)
        selected = is_column | is_diagonal[jnp.maximum(query_block - key_block, 0)]

        by_block = _estimate_for_each_block(head, key_means)
        selected |= is_query_aware & self._covering(by_block.ravel()).reshape(by_block.shape)
        repeats = FLEX_BLOCK // BLOCK
        return Selection(selected.repeat(repeats, axis=0).repeat(repeats, axis=1))

    def _covering(self, masses: Array) -> Bool[Array, "*rows entries"]:
        """Marks the fewest entries of each row that hold `gamma` of its mass."""
        if self.gamma == 1:
            return jnp.ones(masses.shape, bool)
        gaps = 1 / masses
        return gaps <= cutoff(gaps, masses, self.gamma * masses.sum(axis=-1))


def _block_means(rows: Array, num_real: Array) -> Float[Array, "blocks head_size"]:
    """The rows past `num_real` are zero, and do not count."""
    sums = rows.astype(jnp.float32).reshape(-1, FLEX_BLOCK, rows.shape[1]).sum(axis=1)
    counts = jnp.clip(num_real - FLEX_BLOCK * jnp.arange(len(sums)), 1, FLEX_BLOCK)
    return sums / counts[:, None]


def _estimate_for_last_queries(head: Head, key_means: Array) -> Float[Array, " key_blocks"]:
    position = head.start + jnp.arange(len(head.queries))
    is_last = (position >= head.end - LAST_QUERIES) & (position < head.end)
    mean = head.queries.astype(jnp.float32).mean(axis=0, where=is_last[:, None], keepdims=True)
    return _block_softmax(head, mean, head.end[None] - 1, key_means)[0]


def _estimate_for_each_block(
    head: Head, key_means: Array
) -> Float[Array, "query_blocks key_blocks"]:
    query_means = _block_means(head.queries, head.end - head.start)
    positions = head.start + FLEX_BLOCK * jnp.arange(len(query_means))
    masses = _block_softmax(head, query_means, positions, key_means)
    return jnp.where(positions[:, None] < head.end, masses, 0)


def _block_softmax(head: Head, queries: Array, positions: Array, key_means: Array) -> Array:
    key_starts = FLEX_BLOCK * jnp.arange(len(key_means))
    sees = head.sees(positions, key_starts) | head.sees(positions, key_starts + FLEX_BLOCK - 1)
    return jax.nn.softmax(jnp.where(sees, head.scores(queries, key_means), MASKED), axis=1)


def _jensen_shannon_distance(first: Array, second: Array) -> Array:
    middle = (first + second) / 2
    divergence = (rel_entr(first, middle) + rel_entr(second, middle)).sum() / 2
    return jnp.sqrt(jnp.maximum(divergence, 0))
