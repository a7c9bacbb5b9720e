"""Attention and matmul operations, each with an XLA version and Mosaic GPU kernels.

Every operation has one entry point, whose `backend` argument picks the version.
"""

from pallas_kernels.cpu import REORDERED_SUMS, VECTOR_REGISTERS
from pallas_kernels.gated_delta import delta_decode, delta_prefill, delta_sequences
from pallas_kernels.gated_delta.inputs import DeltaInputs
from pallas_kernels.gated_delta.pool import NO_STATE
from pallas_kernels.gated_delta.sizes import why_no_delta_kernel
from pallas_kernels.gpu.architecture import for_cpu, why_not_on
from pallas_kernels.line_masses import LAST_QUERIES, LineMasses, compute_line_masses
from pallas_kernels.matmuls import grouped_matmul, matmul
from pallas_kernels.matmuls.few_rows import dense_loop, dense_loop_takes
from pallas_kernels.matmuls.groups import Groups, RowTiles, choose_tile_rows, sort_into_tiles
from pallas_kernels.matmuls.packed import (
    BITS,
    MAX_GROUP_SIZE,
    SIZE_MULTIPLE,
    Coding,
    Matrices,
    PackedMatrices,
    kernel_takes,
    middle_code,
    pack_codes,
)
from pallas_kernels.matmuls.xla import in_fixed_blocks
from pallas_kernels.online_softmax import attention_scores
from pallas_kernels.options import MASKED, AttentionOptions, Backend, is_visible, why_no_kernels_for
from pallas_kernels.paged_attention import (
    decode_attention,
    prefill_attention,
    selected_pages_attention,
    why_no_kernel,
)
from pallas_kernels.paged_attention.pages import (
    FP8_PAIRS,
    compact_pages,
    pack_fp8,
    page_size_of,
    pages_shape,
    read_pages,
    write_pages,
)
from pallas_kernels.paged_attention.xla_balanced import GRAPHS_WITH_LOOPS
from pallas_kernels.row_sums import sum_rows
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
    "FP8_PAIRS",
    "GRAPHS_WITH_LOOPS",
    "LAST_QUERIES",
    "MASKED",
    "MAX_GROUP_SIZE",
    "NO_STATE",
    "REORDERED_SUMS",
    "SIZE_MULTIPLE",
    "VECTOR_REGISTERS",
    "AttentionOptions",
    "Backend",
    "Coding",
    "DeltaInputs",
    "Groups",
    "LineMasses",
    "Matrices",
    "PackedMatrices",
    "RowTiles",
    "Span",
    "SparseIndex",
    "attended_pairs",
    "attention_scores",
    "choose_tile_rows",
    "compact_pages",
    "compute_line_masses",
    "decode_attention",
    "delta_decode",
    "delta_prefill",
    "delta_sequences",
    "dense_loop",
    "dense_loop_takes",
    "for_cpu",
    "grouped_matmul",
    "in_fixed_blocks",
    "is_visible",
    "kernel_takes",
    "make_index",
    "matmul",
    "middle_code",
    "pack_codes",
    "pack_fp8",
    "page_size_of",
    "pages_shape",
    "prefill_attention",
    "read_pages",
    "selected_pages_attention",
    "sort_into_tiles",
    "sparse_prefill_attention",
    "sum_rows",
    "why_no_delta_kernel",
    "why_no_kernel",
    "why_no_kernels_for",
    "why_not_on",
    "write_pages",
]
