"""How much of dense attention's probability an index keeps, on a sample of a segment's queries."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinfer.sparse.selector import Segment
from pallas_kernels import BLOCK, AttentionOptions, SparseIndex, attention_scores, is_visible

SAMPLED_QUERIES = 64
# One in each 64th of the segment. A fixed stride would meet every block at the same place.
_PLACES = (np.arange(SAMPLED_QUERIES) + np.arange(SAMPLED_QUERIES) * 0.618034 % 1) / SAMPLED_QUERIES


def mass_kept(
    segment: Segment, index: SparseIndex, options: AttentionOptions
) -> Float[Array, " heads"]:
    start, end = segment.span
    rows = (_PLACES * (end - start)).astype(jnp.int32)
    heads, (kv_heads, count, size) = len(segment.queries), segment.keys.shape
    queries = segment.queries[:, rows].reshape(kv_heads, -1, size)
    scores = attention_scores(queries, segment.keys, options).reshape(heads, len(rows), count)
    seen = is_visible((start + rows)[:, None] - jnp.arange(count), options.window)
    weights = jax.nn.softmax(scores, where=seen)

    by_block = weights.reshape(heads, len(rows), -1, BLOCK).sum(axis=3)
    by_column = jnp.take_along_axis(weights, index.columns[:, None], axis=2, mode="clip")
    kept = by_block.sum(axis=2, where=index.blocks[:, rows // BLOCK])
    return (kept + by_column.sum(axis=2, where=index.column_mask[:, rows // BLOCK])).mean(axis=1)
