"""Block-sparse causal attention over paged keys and values, for one segment of a sequence."""

from jax import Array

from pallas_kernels.options import AttentionOptions, Backend
from pallas_kernels.paged_attention import require_kernel
from pallas_kernels.paged_attention.pages import is_latent
from pallas_kernels.sparse_attention import xla
from pallas_kernels.sparse_attention.index import Span, SparseIndex


def sparse_prefill_attention(
    queries: Array,
    pages: Array,
    page_table: Array,
    span: Span,
    index: SparseIndex,
    options: AttentionOptions,
    backend: Backend = "xla",
    sinks: Array | None = None,
) -> Array:
    """Attend [query_blocks * 64, heads, head_size] queries to the keys that `index` names.

    `page_table` is the sequence's own row, and its pages already hold the segment. Rows past the
    span's end give unspecified output. `sinks` is as in `prefill_attention`.
    """
    if is_latent(pages):
        raise ValueError("sparse attention does not take a latent cache")
    if backend == "xla":
        return xla.attend(queries, pages, page_table, span, index, sinks, options)
    require_kernel(queries, pages, options)
    from pallas_kernels.sparse_attention import mosaic

    return mosaic.attend_segment(queries, pages, page_table, span, index, sinks, options, backend)
