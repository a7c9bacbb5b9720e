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

from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.copies import (
    await_copies,
    barrier_at,
    copy_barriers,
    fence,
    store_anywhere,
)
from pallas_kernels.gpu.job import KEYS, load_pages
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.layouts import ROWS, Ref, iota, per_row, swizzled, zeros
from pallas_kernels.gpu.mma import mma
from pallas_kernels.gpu.softmax import HIDDEN, Softmax, capped, empty_softmax, weigh
from pallas_kernels.options import AttentionOptions, Backend, is_visible
from pallas_kernels.sparse_attention.index import Span

TILE_KEYS = 64
TILES_PER_SPLIT = 16
MMA_DEPTH = 32  # of a head that is multiplied at once, which keeps few operands in registers
THREADS = 128
# A row of the skew buffer holds a tile's weights between two runs of zeros. Mosaic refuses a row
# that is padded to avoid bank conflicts.
SKEW_COLUMNS = 3 * TILE_KEYS

Carry = TypeVar("Carry")


class Shared(NamedTuple):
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
            *own_refs, shared = refs
            split = _Split(queries, pages, table, span, shared, options)
            pl.when(split.first_tile < split.end_tile)(lambda: body(split, *own_refs))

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

    (by_split,) = run(_write_log_sums, [], [(num_heads, num_splits, ROWS)], [])
    log_sums = _merge_log_sums(by_split, is_live.reshape(num_splits, -1).any(axis=1), span)
    columns, diagonals = run(
        _write_line_sums,
        [log_sums],
        [(num_heads, num_tiles, TILE_KEYS), (num_heads, num_tiles, THREADS)],
        [plgpu.SMEM((ROWS, SKEW_COLUMNS), jnp.float32)],
    )

    columns = jnp.where(is_live[:, None], columns, 0).reshape(num_heads, -1)
    diagonals = jnp.where(is_live[:, None], diagonals, 0)
    # Half of a tile's diagonals meet the last query in the next tile.
    here, in_next = (half.reshape(num_heads, -1) for half in jnp.split(diagonals, 2, axis=2))
    return columns, here + jnp.pad(in_next[:, :-TILE_KEYS], ((0, 0), (TILE_KEYS, 0)))


def _live_tiles(span: Span, window: int | None) -> tuple[Array, Array]:
    """The range of tiles that hold a key which one of the last queries sees."""
    end_tile = lax.div(span.end + TILE_KEYS - 1, TILE_KEYS)
    if window is None:
        return jnp.int32(0), end_tile
    first_query = jnp.maximum(span.end - ROWS, span.start)
    return lax.div(jnp.maximum(first_query - window + 1, 0), TILE_KEYS), end_tile


def _merge_log_sums(by_split: Array, is_live: Array, span: Span) -> Array:
    """Each query's base-2 log of its denominator. Infinity gives a row no weight at all."""
    by_split = jnp.where(is_live[:, None], by_split, HIDDEN)
    row_max = by_split.max(axis=1)
    log_sums = row_max + jnp.log2(jnp.exp2(by_split - row_max[:, None]).sum(axis=1))
    return jnp.where(span.end - ROWS + jnp.arange(ROWS) >= span.start, log_sums, jnp.inf)


def _shared_memory(pages: Array) -> Shared:
    _, _, _, page_size, head_size = pages.shape
    gpu = current_gpu()
    columns_at_once = head_size if gpu.has_wgmma else MMA_DEPTH
    # cp.async shares a copy out among four warps, in tiles of eight rows.
    is_narrow = page_size < 32 and not gpu.has_tma
    return Shared(
        keys=swizzled((TILE_KEYS, head_size), pages.dtype, 8 if is_narrow else columns_at_once),
        keys_ready=copy_barriers(pl.cdiv(TILE_KEYS, page_size)),
    )


@dataclass
class _Split:
    """A thread block's tiles of keys, and their scores against one head's last queries."""

    queries: Ref
    pages: Ref
    page_table: Ref
    span_ref: Ref
    shared: Shared
    options: AttentionOptions

    def __post_init__(self) -> None:
        self.head = lax.axis_index("head")
        self.number = lax.axis_index("split")
        self.span = Span(self.span_ref[0], self.span_ref[1])
        first_live, end_live = _live_tiles(self.span, self.options.window)
        self.first_tile = jnp.maximum(self.number * TILES_PER_SPLIT, first_live)
        self.end_tile = jnp.minimum((self.number + 1) * TILES_PER_SPLIT, end_live)

    def fold(self, visit: Callable[[Array, Array, float, Carry], Carry], start: Carry) -> Carry:
        """Call `visit(tile, scores, factor, carry)`, where the factor takes scores to base 2."""

        def step(tile: Array, carry: Carry) -> Carry:
            await_copies(barrier_at(self.shared.keys_ready, 0))
            scores, factor = capped(self._products(queries), self.options)
            # The product has ended, so the next keys can arrive while the scores are used.
            pl.when(tile + 1 < self.end_tile)(lambda: self._load_keys(tile + 1))
            return visit(tile, self._mask(tile, scores), factor, carry)

        self._load_keys(self.first_tile)
        queries = self._load_queries()
        return lax.fori_loop(self.first_tile, self.end_tile, step, start)

    def _load_queries(self) -> list[Array]:
        """The queries stay in registers, cut into the parts that one product takes."""
        head_size = self.queries.shape[2]
        depth = head_size if current_gpu().has_wgmma else MMA_DEPTH
        parts = [self.queries.at[self.head, :, pl.ds(n, depth)] for n in range(0, head_size, depth)]
        return [plgpu.load(part, layout=plgpu.Layout.WGMMA, optimized=False) for part in parts]

    def _load_keys(self, tile: Array) -> None:
        kv_head = lax.div(self.head, self.queries.shape[0] // self.pages.shape[1])
        source = self.pages, self.page_table, kv_head, tile * TILE_KEYS, self.span.end
        fence()
        load_pages(*source, KEYS, self.shared.keys, barrier_at(self.shared.keys_ready, 0))

    def _products(self, queries: list[Array]) -> Array:
        keys = self.shared.keys

        def with_wgmma(acc: Ref) -> Array:
            acc[...] = zeros((ROWS, TILE_KEYS))
            plgpu.wgmma(acc, queries[0], keys.transpose((1, 0)))
            return acc[...]

        if current_gpu().has_wgmma:
            return pl.run_scoped(with_wgmma, plgpu.ACC((ROWS, TILE_KEYS), jnp.float32))
        acc = zeros((ROWS, TILE_KEYS))
        for number, part in enumerate(queries):
            acc = mma(acc, part, keys.at[:, pl.ds(number * MMA_DEPTH, MMA_DEPTH)].transpose((1, 0)))
        return acc

    def _mask(self, tile: Array, scores: Array) -> Array:
        # Rows before the segment's start are hidden too, since their windows may hold NaN.
        positions = self.span.end - ROWS + iota(scores.shape, 0)
        distance = positions - tile * TILE_KEYS - iota(scores.shape, 1)
        is_seen = is_visible(distance, self.options.window) & (positions >= self.span.start)
        return jnp.where(is_seen, scores, HIDDEN)


def _write_log_sums(split: _Split, log_sums: Ref) -> None:
    def visit(_: Array, scores: Array, factor: float, softmax: Softmax) -> Softmax:
        return weigh(softmax, scores, factor)[0]

    row_max, row_sum = split.fold(visit, empty_softmax())
    store_anywhere(log_sums.at[split.head, split.number], row_max + jnp.log2(row_sum))


def _write_line_sums(split: _Split, log_sums: Ref, columns: Ref, diagonals: Ref, skew: Ref) -> None:
    """A tile's weights pass through shared memory, where each thread then walks one diagonal."""
    by_thread = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
    no_weight = plgpu.layout_cast(jnp.zeros(THREADS, jnp.float32), by_thread)
    before, tile_weights, after = (skew.at[:, pl.ds(n * TILE_KEYS, TILE_KEYS)] for n in range(3))
    store_anywhere(before, zeros((ROWS, TILE_KEYS)))
    store_anywhere(after, zeros((ROWS, TILE_KEYS)))
    by_row = plgpu.Layout.WGMMA.reduce(1)
    own_log_sums = plgpu.load(log_sums.at[split.head], layout=by_row, optimized=False)

    def visit(tile: Array, scores: Array, factor: float, _: None) -> None:
        weights = jnp.exp2(scores * factor - per_row(own_log_sums, scores))
        store_anywhere(columns.at[split.head, tile], weights.sum(axis=0))
        store_anywhere(tile_weights, weights)
        # Each row is read from one place further on, which lines the diagonals up.
        sums = no_weight
        for row in range(ROWS):
            shifted = skew.at[row, pl.ds(row + 1, THREADS)]
            sums += plgpu.load(shifted, layout=by_thread, optimized=False)
        diagonals[split.head, tile] = sums

    split.fold(visit, None)
