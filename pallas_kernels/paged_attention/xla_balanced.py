"""Decode attention in plain XLA for a GPU: one loop over the live (sequence, key block) items.

Each iteration takes the same number of items, whichever sequences they belong to, so a long
sequence does not slow the short ones. The number of iterations depends on the data. XLA keeps such
a loop on the device only inside a CUDA graph, for which a caller compiles with `GRAPHS_WITH_LOOPS`.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.online_softmax import SoftmaxState, attend_block, init_softmax, normalize
from pallas_kernels.options import MASKED, AttentionOptions, is_visible
from pallas_kernels.paged_attention.pages import read_pages
from pallas_kernels.paged_attention.tiles import fold_heads, fold_sinks, unfold_heads
from pallas_kernels.utils import cdiv, with_columns, zeros_after

# A value for the compiler option `xla_gpu_enable_command_buffer`. The default lacks `WHILE`, and
# then the host reads each loop's condition back before every iteration.
GRAPHS_WITH_LOOPS = (
    "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
)
# The last iteration costs as much as a full one, so a small batch takes small iterations.
ITEMS_PER_SEQUENCE = 4


def decode(
    queries: Array,
    pages: Array,
    page_table: Array,
    lengths: Array,
    sinks: Array | None,
    options: AttentionOptions,
    max_items: int,
    block_keys: int,
) -> Array:
    num_sequences, num_tokens, num_heads, _ = queries.shape
    _, num_kv_heads, _, page_size, _ = pages.shape
    block_pages = min(max(1, block_keys // page_size), page_table.shape[1])
    block_keys = block_pages * page_size
    items_per_iteration = min(max_items, ITEMS_PER_SEQUENCE * num_sequences)

    folded = fold_heads(queries, num_kv_heads)
    row_tokens = jnp.arange(folded.shape[2]) // (num_heads // num_kv_heads)
    begins = jnp.zeros_like(lengths)
    if options.window is not None:
        begins = jnp.maximum(lengths - num_tokens - options.window + 1, 0)
    end_blocks = cdiv(lengths, block_keys)
    counts = end_blocks - begins // block_keys
    item_ends = jnp.cumsum(counts)

    def attend_items(iteration: Array, softmax: SoftmaxState) -> SoftmaxState:
        item = iteration * items_per_iteration + jnp.arange(items_per_iteration)
        is_owner = (item_ends[:, None] - counts[:, None] <= item) & (item < item_ends[:, None])
        sequence = is_owner.argmax(axis=0)
        block = (end_blocks - item_ends)[sequence] + item
        columns = block[:, None] * block_pages + jnp.arange(block_pages)
        page_ids = page_table.at[sequence[:, None], columns].get(mode="clip")
        keys, values = read_pages(pages, page_ids, queries.dtype, options.value_size)

        key_positions = block[:, None] * block_keys + jnp.arange(block_keys)
        positions = (lengths[sequence] - num_tokens)[:, None] + row_tokens
        distances = positions[:, None, :, None] - key_positions[:, None, None, :]
        visible = is_visible(distances, options.window)
        written = (key_positions >= begins[sequence, None]) & (
            key_positions < lengths[sequence, None]
        )
        rows = folded[sequence]
        fresh = init_softmax(rows, options)
        partials = attend_block(
            fresh, rows, keys, values, visible, written[:, None], options, rows.dtype
        )
        return _merge(softmax, partials, is_owner, sequence)

    initial = init_softmax(folded, options, fold_sinks(sinks, num_tokens, num_kv_heads))
    acc = zeros_after(folded, with_columns(folded, options.value_size))
    initial = initial._replace(acc=acc.astype(jnp.float32))
    softmax = lax.fori_loop(0, cdiv(item_ends[-1], items_per_iteration), attend_items, initial)
    return unfold_heads(normalize(softmax), num_tokens).astype(queries.dtype)


def _merge(
    softmax: SoftmaxState, partials: SoftmaxState, is_owner: Array, sequence: Array
) -> SoftmaxState:
    """Merge each item into its sequence. `is_owner` is [sequences, items], false for padding.

    A scatter would add them with atomics, in an order that changes from run to run.
    """
    owner_mask = is_owner[:, :, None, None, None]
    row_max = jnp.maximum(
        softmax.row_max, jnp.where(owner_mask, partials.row_max, MASKED).max(axis=1)
    )
    rescale = jnp.exp(softmax.row_max - row_max)
    weights = jnp.exp(partials.row_max - row_max[sequence])
    acc = partials.acc * weights
    # The matmul would spread a NaN to every sequence, so a broken row shows in its sum instead.
    is_finite = jnp.isfinite(acc).all(axis=-1, keepdims=True)
    row_sum = jnp.where(is_finite, partials.row_sum * weights, jnp.nan)
    acc = jnp.tensordot(
        is_owner.astype(acc.dtype), jnp.where(is_finite, acc, 0), 1, precision="highest"
    )
    row_sum = jnp.where(owner_mask, row_sum, 0).sum(axis=1)
    return SoftmaxState(softmax.acc * rescale + acc, row_max, softmax.row_sum * rescale + row_sum)
