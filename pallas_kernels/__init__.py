"""Attention and quantized matmul operations, each with an XLA version and Mosaic GPU kernels.

Every operation has one entry point, whose `backend` argument picks the version.
"""

from pallas_kernels.gpu.architecture import for_cpu, why_not_on
from pallas_kernels.line_masses import LineMasses, compute_line_masses
from pallas_kernels.online_softmax import attention_scores
from pallas_kernels.options import MASKED, AttentionOptions, Backend, is_visible, why_no_kernels_for
from pallas_kernels.paged_attention import decode_attention, prefill_attention, why_no_kernel
from pallas_kernels.paged_attention.pages import page_size_of, pages_shape, read_pages, write_pages
from pallas_kernels.paged_attention.tiles import cut_into_tiles
from pallas_kernels.paged_attention.xla_balanced import GRAPHS_WITH_LOOPS
from pallas_kernels.quantized_matmul import quantized_matmul
from pallas_kernels.quantized_matmul.matrix import (
    BITS,
    INPUT_MULTIPLE,
    OUTPUT_MULTIPLE,
    Coding,
    PackedMatrices,
    middle_code,
    pack_codes,
)
from pallas_kernels.sparse_attention import sparse_prefill_attention
from pallas_kernels.sparse_attention.index import (
    BLOCK,
    Span,
    SparseIndex,
    attended_pairs,
    make_index,
)

__all__ = [
    "BITS",
    "BLOCK",
    "GRAPHS_WITH_LOOPS",
    "INPUT_MULTIPLE",
    "MASKED",
    "OUTPUT_MULTIPLE",
    "AttentionOptions",
    "Backend",
    "Coding",
    "LineMasses",
    "PackedMatrices",
    "Span",
    "SparseIndex",
    "attended_pairs",
    "attention_scores",
    "compute_line_masses",
    "cut_into_tiles",
    "decode_attention",
    "for_cpu",
    "is_visible",
    "make_index",
    "middle_code",
    "pack_codes",
    "page_size_of",
    "pages_shape",
    "prefill_attention",
    "quantized_matmul",
    "read_pages",
    "sparse_prefill_attention",
    "why_no_kernel",
    "why_no_kernels_for",
    "why_not_on",
    "write_pages",
]
