"""Decode attention in plain XLA for a GPU: one loop over the live (sequence, key block) items.

Each turn takes the same number of items, whichever sequences they belong to, so a long sequence
costs the short ones nothing. The number of turns is data. XLA keeps such a loop on the device only
inside a CUDA graph, for which a caller compiles with `GRAPHS_WITH_LOOPS`.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.buffers import zeros_after
from pallas_kernels.online_softmax import Softmax, attend_block, empty_softmax, normalized
from pallas_kernels.options import MASKED, AttentionOptions, is_visible
from pallas_kernels.paged_attention.pages import read_pages
from pallas_kernels.paged_attention.tiles import cdiv, fold_heads, unfold_heads

# A value for the compiler option `xla_gpu_enable_command_buffer`. The default lacks `WHILE`, and
# then the host reads each loop's condition back before every turn.
GRAPHS_WITH_LOOPS = (
    "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
)
# The last turn is paid for in full, so a small batch takes small turns.
ITEMS_PER_SEQUENCE = 4


def decode(
    queries: Array,
    pages: Array,
    page_table: Array,
    lengths: Array,
    options: AttentionOptions,
    max_items: int,
    block_keys: int,
) -> Array:
    sequences, tokens, heads, _ = queries.shape
    _, kv_heads, _, page_size, _ = pages.shape
    block_pages = min(max(1, block_keys // page_size), page_table.shape[1])
    block_keys = block_pages * page_size
    items_per_turn = min(max_items, ITEMS_PER_SEQUENCE * sequences)

    folded = fold_heads(queries, kv_heads)
    row_tokens = jnp.arange(folded.shape[2]) // (heads // kv_heads)
    begins = jnp.zeros_like(lengths)
    if options.window is not None:
        begins = jnp.maximum(lengths - tokens - options.window + 1, 0)
    end_blocks = cdiv(lengths, block_keys)
    counts = end_blocks - begins // block_keys
    item_ends = jnp.cumsum(counts)

    def attend_items(turn: Array, softmax: Softmax) -> Softmax:
        item = turn * items_per_turn + jnp.arange(items_per_turn)
        owns = (item_ends[:, None] - counts[:, None] <= item) & (item < item_ends[:, None])
        sequence = owns.argmax(axis=0)
        block = (end_blocks - item_ends)[sequence] + item
        columns = block[:, None] * block_pages + jnp.arange(block_pages)
        page_ids = page_table.at[sequence[:, None], columns].get(mode="clip")
        keys, values = read_pages(pages, page_ids, queries.dtype)

        key_positions = block[:, None] * block_keys + jnp.arange(block_keys)
        positions = (lengths[sequence] - tokens)[:, None] + row_tokens
        distances = positions[:, None, :, None] - key_positions[:, None, None, :]
        visible = is_visible(distances, options.window)
        written = (key_positions >= begins[sequence, None]) & (
            key_positions < lengths[sequence, None]
        )
        rows = folded[sequence]
        partials = attend_block(
            empty_softmax(rows), rows, keys, values, visible, written[:, None], options, rows.dtype
        )
        return _merge(softmax, partials, owns, sequence)

    start = empty_softmax(folded)._replace(total=zeros_after(folded).astype(jnp.float32))
    softmax = lax.fori_loop(0, cdiv(item_ends[-1], items_per_turn), attend_items, start)
    return unfold_heads(normalized(softmax), tokens).astype(queries.dtype)


def _merge(softmax: Softmax, partials: Softmax, owns: Array, sequence: Array) -> Softmax:
    """Adds each item to its sequence. `owns` is [sequences, items], and false for padding.

    A scatter would add them with atomics, in an order that changes from run to run.
    """
    is_own = owns[:, :, None, None, None]
    row_max = jnp.maximum(softmax.peak, jnp.where(is_own, partials.peak, MASKED).max(axis=1))
    decay = jnp.exp(softmax.peak - row_max)
    weights = jnp.exp(partials.peak - row_max[sequence])
    acc = partials.total * weights
    # The matmul would spread a NaN to every sequence, so a broken row shows in its sum instead.
    is_finite = jnp.isfinite(acc).all(axis=-1, keepdims=True)
    row_sum = jnp.where(is_finite, partials.mass * weights, jnp.nan)
    acc = jnp.tensordot(
        owns.astype(acc.dtype), jnp.where(is_finite, acc, 0), 1, precision="highest"
    )
    row_sum = jnp.where(is_own, row_sum, 0).sum(axis=1)
    return Softmax(softmax.total * decay + acc, row_max, softmax.mass * decay + row_sum)
