"""Attention over a paged KV cache: one entry point per operation, for XLA and for Mosaic GPU."""

from pallas_kernels.paged_attention import decode_attention, prefill_attention, why_no_kernel
from pallas_kernels.paged_attention.options import AttentionOptions, Backend
from pallas_kernels.paged_attention.pages import pages_shape, write_pages
from pallas_kernels.paged_attention.tiles import cut_into_tiles

__all__ = [
    "AttentionOptions",
    "Backend",
    "cut_into_tiles",
    "decode_attention",
    "pages_shape",
    "prefill_attention",
    "why_no_kernel",
    "write_pages",
]
