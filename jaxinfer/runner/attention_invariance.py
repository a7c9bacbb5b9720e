"""A start-up check that the attention kernels give a query the same bits in prefill and decode.

The engine's own probe is shorter than a segment of keys, so it never reaches a fold or a merge.
"""

from typing import Any

import jax
import numpy as np

from jaxinfer.model.cache import PagedCacheSpec
from jaxinfer.utils.errors import first_line
from jaxinfer.utils.rounding import cdiv
from pallas_kernels import (
    AttentionOptions,
    Backend,
    decode_attention,
    pack_fp8,
    pages_shape,
    prefill_attention,
)
from pallas_kernels.gpu.tuning import current_tuning, tuned

SEGMENT_KEYS = 128
LENGTH = 6 * SEGMENT_KEYS
TOKENS = 4


def invariance_fault(
    cache: PagedCacheSpec, score_cap: float | None, page_size: int, backend: Backend, device: Any
) -> str | None:
    """Compares a prefill that folds every segment with a decode whose later ones are merged."""
    window = cache.window and 4 * SEGMENT_KEYS
    options = AttentionOptions(
        cache.head_size**-0.5, window, score_cap, batch_invariant=True, value_size=cache.value_size
    )
    group_size = cache.num_heads // cache.heads.num_kv_heads
    sinks = np.linspace(6, 0, group_size, dtype=np.float32) if cache.has_sinks else None
    settings: dict[str, Any] = {"options": options, "backend": backend, "sinks": sinks}
    tuning = current_tuning()._replace(segment_keys=SEGMENT_KEYS)

    @jax.jit
    def both_ways(queries: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        starts = jax.numpy.array([0, TOKENS])
        pages, table, lengths = arrays
        with tuned(tuning._replace(max_splits=1)):
            prefilled = prefill_attention(queries, pages, table, lengths, starts, **settings)
        with tuned(tuning._replace(max_splits=2)):
            decoded = decode_attention(queries[None], pages, table, lengths, **settings)
        return prefilled, decoded[0]

    try:
        arguments = jax.device_put(_canceling_input(cache, page_size), device)
        prefilled, decoded = (np.asarray(output, np.float32) for output in both_ways(*arguments))
    except Exception as error:  # The compiler and the driver raise many kinds.
        return f"the batch-invariant kernels failed: {first_line(error)}"
    if not np.array_equal(prefilled, decoded):
        return "the batch-invariant kernels give a query other bits in decode than in prefill"
    return None


def _canceling_input(cache: PagedCacheSpec, page_size: int) -> tuple[np.ndarray, ...]:
    """Returns queries, pages, page table and lengths for which the segments' results nearly cancel.

    A difference in their last bits then survives the rounding of the output to 16 bits.
    """
    rng = np.random.default_rng(0)
    dtype = jax.numpy.dtype(cache.dtype)
    num_pages = cdiv(LENGTH, page_size)
    has_values = cache.value_size is None
    pages = rng.standard_normal(pages_shape(num_pages, 1, page_size, cache.head_size, has_values))
    segment = np.arange(num_pages * page_size).reshape(num_pages, 1, page_size, 1) // SEGMENT_KEYS
    pages[:, :, -1, :, : cache.value_size] += 64 * (-1) ** segment
    group_size = cache.num_heads // cache.heads.num_kv_heads
    queries = 0.02 * rng.standard_normal((TOKENS, group_size, cache.head_size))
    if not has_values:
        # The large values are also columns of the keys, and must not decide the scores.
        queries[..., : cache.value_size] = 0
    table = np.arange(num_pages, dtype=np.int32)[None]
    pages = pages.astype(dtype)
    if cache.options.fp8:
        pages = np.asarray(pack_fp8(*jax.numpy.split(pages, 2, axis=2)))
    return queries.astype(dtype), pages, table, np.array([LENGTH], np.int32)
