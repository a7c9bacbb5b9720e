"""The line masses on a GPU, in two launches that never write a score to global memory.

A thread block takes one head and one split of the keys. The first launch finds each query's
softmax denominator, and the second sums the weights. A split that holds no visible key ends at
once and writes nothing. Splits lie at fixed positions, so no sum depends on the table's width.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import indexed
from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.attention_job import load_pages
from pallas_kernels.gpu.copies import (
    await_copies,
    barrier_at,
    copy_barriers,
    fence,
    store_unoptimized,
)
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.layouts import (
    ROWS,
    Ref,
    broadcast_rows,
    iota,
    swizzled,
    unknown_zero,
    zeros,
)
from pallas_kernels.gpu.mma import mma
from pallas_kernels.gpu.softmax import (
    MASKED_SCORE,
    SoftmaxState,
    apply_soft_cap,
    init_softmax,
    update_softmax,
)
from pallas_kernels.gpu.stages import widen_fp8, with_fp8_as
from pallas_kernels.options import AttentionOptions, Backend, is_visible
from pallas_kernels.paged_attention.pages import KEYS, is_fp8
from pallas_kernels.sparse_attention.index import Span

TILE_KEYS = 64
TILES_PER_SPLIT = 16
# `mma` takes this many columns of a head at a time, which keeps few operands in registers.
MMA_DEPTH = 32
THREADS = 128
# A row of the skew buffer holds a tile's weights between two runs of zeros. Mosaic refuses a row
# that is padded to avoid bank conflicts.
SKEW_COLUMNS = 3 * TILE_KEYS

Carry = TypeVar("Carry")


class SharedMemory(NamedTuple):
    keys: Ref
    keys_ready: Ref | None


def sum_lines(
    last_queries: Array,
    pages: Array,
    page_table: Array,
    span: Span,
    options: AttentionOptions,
    backend: Backend,
) -> tuple[Array, Array]:
    """Sum the attention of [heads, 64, head_size] queries by column and by diagonal."""
    has_fp8 = is_fp8(pages)
    pages = with_fp8_as(last_queries.dtype, pages)
    num_heads = len(last_queries)
    num_splits = pl.cdiv(len(page_table) * pages.shape[3], TILES_PER_SPLIT * TILE_KEYS)
    num_tiles = num_splits * TILES_PER_SPLIT
    first_tile, end_tile = _live_tiles(span, options.window)
    is_live = (jnp.arange(num_tiles) >= first_tile) & (jnp.arange(num_tiles) < end_tile)

    def run(
        body: Callable[..., None],
        inputs: list[Array],
        shapes: list[tuple[int, ...]],
        scratch: list[Any],
    ) -> Any:
        def kernel(queries: Ref, pages: Ref, table: Ref, span: Ref, *refs: Ref) -> None:
            *body_refs, shared = refs
            split = _KeySplit(queries, pages, table, span, shared, options, has_fp8)
            pl.when(split.first_tile < split.end_tile)(lambda: body(split, *body_refs))

        return launch(
            kernel,
            [last_queries, pages, page_table, jnp.stack(span), *inputs],
            interpret=backend == "interpret",
            out_type=tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes),
            scratch_types=[*scratch, _shared_memory(pages)],
            # Heads run fastest, so a KV head's queries find its keys in the L2 cache.
            grid=(num_splits, num_heads),
            grid_names=("split", "head"),
            kernel_name=body.__name__.lstrip("_"),
            # The column sums cross four warps, with a float32 for each key.
            compiler_params=plgpu.CompilerParams(
                approx_math=True, reduction_scratch_bytes=4 * 4 * TILE_KEYS
            ),
        )

    (split_lse,) = run(_write_log_sums, [], [(num_heads, num_splits, ROWS)], [])
    lse = _merge_lse(split_lse, is_live.reshape(num_splits, -1).any(axis=1), span)
    columns, diagonals = run(
        _write_line_sums,
        [lse],
        [(num_heads, num_tiles, TILE_KEYS), (num_heads, num_tiles, THREADS)],
        [plgpu.SMEM((ROWS, SKEW_COLUMNS), jnp.float32)],
    )

    columns = jnp.where(is_live[:, None], columns, 0).reshape(num_heads, -1)
    diagonals = jnp.where(is_live[:, None], diagonals, 0)
    # Half of a tile's diagonals meet the last query in the next tile.
    in_this_tile, in_next_tile = (
        half.reshape(num_heads, -1) for half in jnp.split(diagonals, 2, axis=2)
    )
    return columns, in_this_tile + jnp.pad(in_next_tile[:, :-TILE_KEYS], ((0, 0), (TILE_KEYS, 0)))


def _live_tiles(span: Span, window: int | None) -> tuple[Array, Array]:
    """The range of tiles that hold a key which one of the last queries sees."""
    end_tile = lax.div(span.end + TILE_KEYS - 1, TILE_KEYS)
    if window is None:
        return jnp.int32(0), end_tile
    first_query = jnp.maximum(span.end - ROWS, span.start)
    return lax.div(jnp.maximum(first_query - window + 1, 0), TILE_KEYS), end_tile


def _merge_lse(split_lse: Array, is_live: Array, span: Span) -> Array:
    """Merge the splits' base-2 logsumexps. A row before the segment gets infinity: no weight."""
    split_lse = jnp.where(is_live[:, None], split_lse, MASKED_SCORE)
    row_max = split_lse.max(axis=1)
    lse = row_max + jnp.log2(jnp.exp2(split_lse - row_max[:, None]).sum(axis=1))
    return jnp.where(span.end - ROWS + jnp.arange(ROWS) >= span.start, lse, jnp.inf)


def _shared_memory(pages: Array) -> SharedMemory:
    _, _, _, page_size, head_size = pages.shape
    gpu = current_gpu()
    columns_at_once = head_size if gpu.has_wgmma else MMA_DEPTH
    # cp.async divides a copy among four warps, in tiles of eight rows.
    is_narrow = page_size < 32 and not gpu.has_tma
    return SharedMemory(
        keys=swizzled((TILE_KEYS, head_size), pages.dtype, 8 if is_narrow else columns_at_once),
        keys_ready=copy_barriers(pl.cdiv(TILE_KEYS, page_size)),
    )


@dataclass
class _KeySplit:
    """A thread block's tiles of keys, and their scores against one head's last queries."""

    queries: Ref
    pages: Ref
    page_table: Ref
    span_ref: Ref
    shared: SharedMemory
    options: AttentionOptions
    is_fp8: bool

    def __post_init__(self) -> None:
        self.head = lax.axis_index("head")
        self.split_index = lax.axis_index("split")
        self.span = Span(self.span_ref[0], self.span_ref[1])
        first_live, end_live = _live_tiles(self.span, self.options.window)
        self.first_tile = jnp.maximum(self.split_index * TILES_PER_SPLIT, first_live)
        self.end_tile = jnp.minimum((self.split_index + 1) * TILES_PER_SPLIT, end_live)

    def fold(self, visit: Callable[[Array, Array, float, Carry], Carry], start: Carry) -> Carry:
        """Call `visit(tile, scores, log2_scale, carry)` on each tile, and return the carry."""

        def step(tile: Array, carry: Carry) -> Carry:
            await_copies(barrier_at(self.shared.keys_ready, 0))
            if self.is_fp8:
                widen_fp8(self.shared.keys, KEYS)
            scores, log2_scale = apply_soft_cap(self._qk_matmul(tile, queries), self.options)
            # The matmul has ended, so the next keys can arrive while the scores are used.
            pl.when(tile + 1 < self.end_tile)(lambda: self._load_keys(tile + 1))
            return visit(tile, self._mask(tile, scores), log2_scale, carry)

        self._load_keys(self.first_tile)
        queries = self._load_queries()
        return lax.fori_loop(self.first_tile, self.end_tile, step, start)

    def _load_queries(self) -> list[Array]:
        """Load the queries into registers, cut into the parts that one matmul takes."""
        head_size = self.queries.shape[2]
        depth = head_size if current_gpu().has_wgmma else MMA_DEPTH
        parts = [self.queries.at[self.head, :, pl.ds(n, depth)] for n in range(0, head_size, depth)]
        return [plgpu.load(part, layout=plgpu.Layout.WGMMA, optimized=False) for part in parts]

    def _load_keys(self, tile: Array) -> None:
        kv_head = lax.div(self.head, self.queries.shape[0] // self.pages.shape[1])
        first_key = tile * TILE_KEYS
        fence()
        barrier = barrier_at(self.shared.keys_ready, 0)
        stage = self.shared.keys
        load_pages(
            self.pages, self.page_table, kv_head, first_key, self.span.end, KEYS, stage, barrier
        )

    def _qk_matmul(self, tile: Array, queries: list[Array]) -> Array:
        keys = self.shared.keys
        if current_gpu().has_wgmma and keys.shape[1] > 256:
            keys = keys.at[pl.ds(unknown_zero(tile) * TILE_KEYS, TILE_KEYS)]

        def with_wgmma(acc: Ref) -> Array:
            acc[...] = zeros((ROWS, TILE_KEYS))
            plgpu.wgmma(acc, queries[0], keys.transpose((1, 0)))
            return acc[...]

        if current_gpu().has_wgmma:
            return pl.run_scoped(with_wgmma, plgpu.ACC((ROWS, TILE_KEYS), jnp.float32))
        acc = zeros((ROWS, TILE_KEYS))
        for i, part in enumerate(queries):
            acc = mma(acc, part, keys.at[:, pl.ds(i * MMA_DEPTH, MMA_DEPTH)].transpose((1, 0)))
        return acc

    def _mask(self, tile: Array, scores: Array) -> Array:
        # The queries of the widest head leave no registers to keep an iota in.
        indices = indexed.indices if self.queries.shape[2] > 256 else iota
        # Rows before the segment's start are masked too, since their windows may hold NaN.
        positions = self.span.end - ROWS + indices(scores.shape, 0)
        distance = positions - tile * TILE_KEYS - indices(scores.shape, 1)
        is_seen = is_visible(distance, self.options.window) & (positions >= self.span.start)
        return jnp.where(is_seen, scores, MASKED_SCORE)


def _write_log_sums(split: _KeySplit, lse: Ref) -> None:
    """The first kernel: write each query's base-2 logsumexp over this split's keys."""

    def visit(_: Array, scores: Array, log2_scale: float, softmax: SoftmaxState) -> SoftmaxState:
        return update_softmax(softmax, scores, log2_scale)[0]

    row_max, row_sum = split.fold(visit, init_softmax())
    store_unoptimized(lse.at[split.head, split.split_index], row_max + jnp.log2(row_sum))


def _write_line_sums(split: _KeySplit, lse: Ref, columns: Ref, diagonals: Ref, skew: Ref) -> None:
    """The second kernel: write the sums of each tile's columns and diagonals.

    A tile's probabilities pass through shared memory, where each thread then walks one diagonal.
    """
    by_thread = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
    zero_sums = plgpu.layout_cast(jnp.zeros(THREADS, jnp.float32), by_thread)
    before, tile_probs, after = (skew.at[:, pl.ds(n * TILE_KEYS, TILE_KEYS)] for n in range(3))
    store_unoptimized(before, zeros((ROWS, TILE_KEYS)))
    store_unoptimized(after, zeros((ROWS, TILE_KEYS)))
    by_row = plgpu.Layout.WGMMA.reduce(1)
    head_lse = plgpu.load(lse.at[split.head], layout=by_row, optimized=False)

    def visit(tile: Array, scores: Array, log2_scale: float, _: None) -> None:
        probs = jnp.exp2(scores * log2_scale - broadcast_rows(head_lse, scores))
        store_unoptimized(columns.at[split.head, tile], probs.sum(axis=0))
        store_unoptimized(tile_probs, probs)
        # Each row is read from one place further on, which lines the diagonals up.
        sums = zero_sums
        for row in range(ROWS):
            shifted = skew.at[row, pl.ds(row + 1, THREADS)]
            sums += plgpu.load(shifted, layout=by_thread, optimized=False)
        diagonals[split.head, tile] = sums

    split.fold(visit, None)
