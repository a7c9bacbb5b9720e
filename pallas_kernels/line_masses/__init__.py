"""The attention of a segment's last queries, summed along each column and each diagonal.

Vertical-slash selection ranks its lines by these sums. Both versions read the keys from their
pages, and visit only those that hold tokens.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.line_masses import xla
from pallas_kernels.options import AttentionOptions, Backend
from pallas_kernels.paged_attention import require_kernel
from pallas_kernels.sparse_attention.index import BLOCK, Span
from pallas_kernels.utils import cdiv

LAST_QUERIES = 64  # as in MInference; also the rows of one tensor-core tile


class LineMasses(NamedTuple):
    """The attention probability that lies on each column and each diagonal.

    Each field is float32[heads, capacity], and is zero from the segment's end on. The capacity is
    the page table's tokens, rounded up to whole blocks.
    """

    columns: Array  # by the key's position
    diagonals: Array  # by the key's distance before its query


def compute_line_masses(
    queries: Array,
    pages: Array,
    page_table: Array,
    span: Span,
    options: AttentionOptions,
    backend: Backend = "xla",
) -> LineMasses:
    """Sum the attention of a segment's last 64 queries by column and by diagonal.

    `queries` is [tokens, heads, head_size], and `page_table` is the sequence's row. The pages
    already hold the segment. Slots that it cannot see may hold anything, NaN included.
    """
    # In a short segment the first rows lie before its start, and both versions leave them out.
    positions = span.end - LAST_QUERIES + jnp.arange(LAST_QUERIES)
    last_queries = queries[jnp.maximum(positions - span.start, 0)].swapaxes(0, 1)
    if backend == "xla":
        columns, diagonals = xla.sum_lines(last_queries, pages, page_table, span, options)
    else:
        require_kernel(queries, pages, options)
        from pallas_kernels.line_masses import mosaic

        columns, diagonals = mosaic.sum_lines(
            last_queries, pages, page_table, span, options, backend
        )

    capacity = len(page_table) * pages.shape[3]
    index = jnp.arange(cdiv(capacity, BLOCK) * BLOCK)
    # Both versions number a diagonal by the key at which it meets the last query.
    crossing = span.end - 1 - index
    return LineMasses(
        columns=jnp.where(index < span.end, columns[:, : len(index)], 0),
        diagonals=jnp.where(index < span.end, diagonals[:, jnp.maximum(crossing, 0)], 0),
    )
