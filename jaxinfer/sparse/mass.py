"""Estimates the attention mass that a selection keeps, from a sample of a segment's queries."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinfer.sparse.segment import Segment
from pallas_kernels import BLOCK, AttentionOptions, SparseIndex, attention_scores, is_visible

NUM_SAMPLED_QUERIES = 64
# One query is sampled from each 64th of the segment, at an offset that follows the golden ratio. A
# fixed stride would meet every block at the same place.
_STRATA = np.arange(NUM_SAMPLED_QUERIES)
_SAMPLED_FRACTIONS = (_STRATA + _STRATA * 0.618034 % 1) / NUM_SAMPLED_QUERIES


def mass_kept(
    segment: Segment, index: SparseIndex, options: AttentionOptions
) -> Float[Array, " heads"]:
    """Returns the dense attention probability on the selected keys, averaged over the sample."""
    start, end = segment.span
    rows = (_SAMPLED_FRACTIONS * (end - start)).astype(jnp.int32)
    num_heads = len(segment.queries)
    num_kv_heads, num_keys, head_size = segment.keys.shape
    queries = segment.queries[:, rows].reshape(num_kv_heads, -1, head_size)
    scores = attention_scores(queries, segment.keys, options)
    scores = scores.reshape(num_heads, len(rows), num_keys)
    visible = is_visible((start + rows)[:, None] - jnp.arange(num_keys), options.window)
    probs = jax.nn.softmax(scores, where=visible)

    by_block = probs.reshape(num_heads, len(rows), -1, BLOCK).sum(axis=3)
    by_column = jnp.take_along_axis(probs, index.columns[:, None], axis=2, mode="clip")
    in_blocks = by_block.sum(axis=2, where=index.blocks[:, rows // BLOCK])
    in_columns = by_column.sum(axis=2, where=index.column_mask[:, rows // BLOCK])
    return (in_blocks + in_columns).mean(axis=1)
