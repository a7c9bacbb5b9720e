"""Paged attention in plain XLA: an online softmax in loops that visit live pages only."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.cpu import EMULATES_BFLOAT16
from pallas_kernels.gpu.architecture import for_cpu
from pallas_kernels.gpu.tuning import current_tuning
from pallas_kernels.online_softmax import SoftmaxState, attend_block, init_softmax, normalize
from pallas_kernels.options import AttentionOptions, is_visible
from pallas_kernels.paged_attention import xla_balanced
from pallas_kernels.paged_attention.pages import read_pages
from pallas_kernels.paged_attention.tiles import (
    cut_into_tiles,
    fold_heads,
    fold_sinks,
    unfold_heads,
)
from pallas_kernels.utils import with_columns, zeros_after


class Tiling(NamedTuple):
    """The block sizes and matmul dtypes of the loops."""

    decode_sequences: int  # The sequences in one loop all run as long as the longest.
    decode_keys: int
    decode_in_float32: bool
    prefill_queries: int
    prefill_keys: int
    prefill_in_float32: bool = False
    decodes_apart: bool = True  # in prefill, one-token sequences take the decode loop
    # Whether decode uses `xla_balanced`, whose iterations each take `decode_sequences` blocks of
    # keys from any of the sequences.
    balances_decode: bool = False


# On a CPU, padding dominates the cost, and thin matmuls are slower in bf16 than in float32.
CPU_TILING = Tiling(8, 64, True, 128, 256, prefill_in_float32=EMULATES_BFLOAT16)
# Prefill and decode must sum over the same blocks of keys, in matmuls that round alike.
INVARIANT_CPU_TILING = Tiling(8, 128, True, 128, 128, prefill_in_float32=True)


def gpu_tiling() -> Tiling:
    tuning = current_tuning()
    return Tiling(
        decode_sequences=tuning.xla_decode_items,
        decode_keys=tuning.xla_decode_keys,
        decode_in_float32=False,
        prefill_queries=tuning.xla_prefill_queries,
        prefill_keys=tuning.xla_prefill_keys,
        balances_decode=True,
    )


def for_platform(
    operation: Callable[..., Array], *arrays: Array | None, options: AttentionOptions
) -> Array:
    """Call `prefill` or `decode` with the tiling that suits the default device."""
    if for_cpu():
        tiling = INVARIANT_CPU_TILING if options.batch_invariant else CPU_TILING
    elif options.batch_invariant:
        # Prefill and decode must sum over the same blocks of keys here too.
        tiling = gpu_tiling()._replace(decodes_apart=False, balances_decode=False)
        tiling = tiling._replace(prefill_keys=tiling.decode_keys)
    else:
        tiling = gpu_tiling()
    return operation(*arrays, options=options, tiling=tiling)


def decode(
    queries: Array,
    pages: Array,
    page_table: Array,
    lengths: Array,
    sinks: Array | None,
    options: AttentionOptions,
    tiling: Tiling,
) -> Array:
    if tiling.balances_decode:
        return xla_balanced.decode(
            queries,
            pages,
            page_table,
            lengths,
            sinks,
            options,
            tiling.decode_sequences,
            tiling.decode_keys,
        )
    num_sequences, num_tokens = queries.shape[:2]
    batch_size = min(num_sequences, tiling.decode_sequences)

    def attend_from(first: Array | int) -> Array:
        ends = lax.dynamic_slice_in_dim(lengths, first, batch_size)
        return _attend(
            lax.dynamic_slice_in_dim(queries, first, batch_size),
            pages,
            page_table,
            sinks,
            rows=first + jnp.arange(batch_size),
            first_positions=ends - num_tokens,
            ends=ends,
            options=options,
            block_keys=tiling.decode_keys,
            matmul_dtype=jnp.float32 if tiling.decode_in_float32 else queries.dtype,
        )

    if batch_size == num_sequences:
        return attend_from(0)

    def attend_group(group: Array, outputs: Array) -> Array:
        first = jnp.minimum(group * batch_size, num_sequences - batch_size)
        return lax.dynamic_update_slice_in_dim(outputs, attend_from(first), first, 0)

    num_live = jnp.max(jnp.where(lengths > 0, jnp.arange(num_sequences) + 1, 0))
    num_groups = -(-num_live // batch_size)  # rounded up
    outputs = zeros_after(queries, with_columns(queries, options.value_size))
    return lax.fori_loop(0, num_groups, attend_group, outputs)


def prefill(
    queries: Array,
    pages: Array,
    page_table: Array,
    lengths: Array,
    query_starts: Array,
    is_decode: Array,
    sinks: Array | None,
    options: AttentionOptions,
    tiling: Tiling,
) -> Array:
    num_tokens = len(queries)
    tile_size = min(num_tokens, tiling.prefill_queries)
    starts = query_starts[:-1]
    sizes = jnp.diff(query_starts)
    # A whole tile for one token would be mostly padding, so those take the decode loop.
    is_decode &= tiling.decodes_apart
    tiles = cut_into_tiles(jnp.where(is_decode, 0, sizes), tile_size, num_tokens)
    padded = jnp.pad(queries, ((0, tile_size), (0, 0), (0, 0)))

    def attend_tile(tile: Array, outputs: Array) -> Array:
        sequence = tiles.sequence[tile]
        offset = tiles.offset[tile]
        start = starts[sequence] + offset
        first_position = lengths[sequence] - sizes[sequence] + offset
        result = _attend(
            lax.dynamic_slice_in_dim(padded, start, tile_size)[None],
            pages,
            page_table,
            sinks,
            rows=sequence[None],
            first_positions=first_position[None],
            ends=jnp.minimum(first_position + tile_size, lengths[sequence])[None],
            options=options,
            block_keys=tiling.prefill_keys,
            matmul_dtype=jnp.float32 if tiling.prefill_in_float32 else queries.dtype,
        )
        # What spills past the sequence's end is overwritten by the tiles that follow.
        return lax.dynamic_update_slice_in_dim(outputs, result[0], start, 0)

    outputs = zeros_after(padded, with_columns(padded, options.value_size))
    outputs = lax.fori_loop(0, tiles.used, attend_tile, outputs)[:num_tokens]
    if not tiling.decodes_apart:
        return outputs
    decode_outputs = decode(
        padded[starts][:, None],
        pages,
        page_table,
        jnp.where(is_decode, lengths, 0),
        sinks,
        options,
        tiling,
    )
    return outputs.at[jnp.where(is_decode, starts, num_tokens)].set(
        decode_outputs[:, 0], mode="drop"
    )


def _attend(
    queries: Array,
    pages: Array,
    page_table: Array,
    sinks: Array | None,
    *,
    rows: Array,
    first_positions: Array,
    ends: Array,
    options: AttentionOptions,
    block_keys: int,
    matmul_dtype: DTypeLike,
) -> Array:
    """Attend [tiles, tokens, heads, head_size] queries, a block of keys at a time.

    Tile t holds consecutive queries of page table row `rows[t]`, from position `first_positions[t]`
    on, and sees the keys below `ends[t]`.
    """
    _, num_tokens, num_heads, _ = queries.shape
    _, num_kv_heads, _, page_size, _ = pages.shape
    block_pages = max(1, block_keys // page_size)
    block_keys = block_pages * page_size

    folded = fold_heads(queries, num_kv_heads).astype(matmul_dtype)
    row_tokens = jnp.arange(folded.shape[2]) // (num_heads // num_kv_heads)
    positions = (first_positions[:, None] + row_tokens)[:, None, :, None]
    num_rows = folded.shape[2]
    if options.batch_invariant and num_rows == 1:
        # XLA sums the matmul of a lone row in another order.
        folded = jnp.concatenate([folded, folded], axis=2)
    begins = jnp.zeros_like(ends)
    if options.window is not None:
        begins = jnp.maximum(first_positions - options.window + 1, 0)
    first_blocks = begins // block_keys

    def attend_step(step: Array, softmax: SoftmaxState) -> SoftmaxState:
        block = (first_blocks + step)[:, None]
        columns = block * block_pages + jnp.arange(block_pages)
        page_ids = page_table.at[rows[:, None], columns].get(mode="clip")
        keys, values = read_pages(pages, page_ids, queries.dtype, options.value_size)
        key_positions = block * block_keys + jnp.arange(block_keys)
        visible = is_visible(positions - key_positions[:, None, None, :], options.window)
        written = ((key_positions >= begins[:, None]) & (key_positions < ends[:, None]))[:, None]
        return attend_block(softmax, folded, keys, values, visible, written, options, matmul_dtype)

    end_blocks = -(-ends // block_keys)  # rounded up
    num_steps = jnp.max(end_blocks - first_blocks)
    initial = init_softmax(folded, options, fold_sinks(sinks, num_tokens, num_kv_heads))
    softmax = lax.fori_loop(0, num_steps, attend_step, initial)
    return unfold_heads(normalize(softmax)[:, :, :num_rows], num_tokens).astype(queries.dtype)
