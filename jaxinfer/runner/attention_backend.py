"""Choosing between the Pallas kernels and the XLA version of attention."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxinfer.model.cache import CacheOptions, Fp8Scales, PagedCacheSpec
from jaxinfer.model.mixers.attention import score_caps
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.attention_invariance import invariance_fault
from jaxinfer.utils.errors import first_line
from jaxinfer.utils.rounding import cdiv
from pallas_kernels import (
    AttentionOptions,
    Backend,
    Span,
    compute_line_masses,
    decode_attention,
    make_index,
    pack_fp8,
    pages_shape,
    prefill_attention,
    sparse_prefill_attention,
    why_no_kernel,
    why_not_on,
)

logger = logging.getLogger(__name__)

TOLERANCE = 0.05  # This is well above 16-bit rounding, and well below a wrong key or mask.
LONGEST = 1500
CHECK_NOTICE = (
    'checking the attention kernels; if the process dies here, attention_backend="xla" skips '
    "the kernels and this check"
)


def choose_backend(
    requested: str,
    spec: ModelSpec,
    device: Any,
    page_size: int,
    sparse: bool = False,
    deterministic: bool = False,
) -> Backend:
    if requested == "xla":
        return "xla"
    on_cpu = device.platform == "cpu"
    obstacles = (
        why_no_kernel(spec.dtype, cache.head_size, page_size, cache.value_size)
        for cache in spec.paged_caches
    )
    obstacle = next(filter(None, obstacles), None)
    if not obstacle and not on_cpu:
        largest_head = max((cache.head_size for cache in spec.paged_caches), default=0)
        obstacle = why_not_on(device, largest_head)
    if requested == "pallas":
        if obstacle:
            raise ValueError(f"attention_backend='pallas' cannot run: {obstacle}")
        return "interpret" if on_cpu else "mosaic"
    if on_cpu:
        return "xla"
    if not obstacle:
        # A bad TMA descriptor aborts the process, and this line is then the only hint. It is a
        # warning so that it shows where logging was never set up. Handlers flush each record.
        logger.warning(CHECK_NOTICE)
        obstacle = kernel_fault(spec, page_size, "mosaic", device, sparse, deterministic)
    if obstacle:
        _warn_once(obstacle)
        return "xla"
    return "mosaic"


def kernel_fault(
    spec: ModelSpec,
    page_size: int,
    backend: Backend,
    device: object,
    sparse: bool = False,
    deterministic: bool = False,
) -> str | None:
    """Runs each kernel on random input, and says how it differs from XLA, if it does.

    For a deterministic engine it runs the batch-invariant kernels, and also compares their bits.
    """
    # A layer that reads another layer's pages runs the same kernels.
    caches = (
        dataclasses.replace(cache, owner=None, options=_as_kernels_see(cache.options))
        for cache in spec.paged_caches
    )
    faults = (
        _layer_fault(cache, score_cap, page_size, backend, device, sparse, deterministic)
        for cache in dict.fromkeys(caches)
        for score_cap in score_caps(spec)
    )
    return next(filter(None, faults), None)


def _as_kernels_see(options: CacheOptions) -> CacheOptions:
    return CacheOptions(fp8=options.fp8 and Fp8Scales())


def _layer_fault(
    cache: PagedCacheSpec,
    score_cap: float | None,
    page_size: int,
    backend: Backend,
    device: object,
    sparse: bool,
    deterministic: bool,
) -> str | None:
    rng = np.random.default_rng(0)
    # A decode row that is long enough to be split, a prompt's later chunk, and a whole prompt.
    lengths = np.array([LONGEST, 700, 70], np.int32)
    starts = np.array([0, 1, 30, 100], np.int32)
    table = rng.permutation(3 * cdiv(LONGEST, page_size)).reshape(3, -1).astype(np.int32)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape).astype(jax.numpy.dtype(cache.dtype))

    has_values = cache.value_size is None
    num_kv_heads = 2 if has_values else 1
    num_heads = num_kv_heads * cache.num_heads // cache.heads.num_kv_heads
    pages = normal(*pages_shape(table.size, num_kv_heads, page_size, cache.head_size, has_values))
    for row, length in enumerate(lengths):  # Stale pages may hold NaN.
        unused = np.arange(length, table.shape[1] * page_size)
        pages[table[row, unused // page_size], :, :, unused % page_size] = np.nan
    queries = 3 * normal(100, num_heads, cache.head_size)
    queries = queries.astype(pages.dtype)
    if cache.options.fp8:
        pages = np.asarray(pack_fp8(*jax.numpy.split(pages, 2, axis=2)))
    with_drafts = queries[:15].reshape(3, 5, *queries.shape[1:])
    cases: list[tuple[Callable[..., jax.Array], tuple[Any, ...]]] = [
        (prefill_attention, (queries, pages, table, lengths, starts)),
        (decode_attention, (queries[:3, None], pages, table, lengths)),
        (decode_attention, (with_drafts, pages, table, lengths)),
    ]
    if sparse and has_values:
        cases.append((line_masses, (queries[:64], pages, table[0])))
        choice = rng.random((num_heads, 1, 11)) < 0.3, rng.integers(700, size=(num_heads, 90))
        cases.append((sparse_prefill, (queries[:64], pages, table[1], *choice)))
    window = cache.window and min(cache.window, 600)
    options = AttentionOptions(
        cache.head_size**-0.5, window, score_cap, deterministic, cache.value_size
    )
    # These range from most of a row's softmax to none of it.
    sinks = np.linspace(12, 0, num_heads, dtype=np.float32) if cache.has_sinks else None
    for operation, arguments in cases:
        jitted = jax.jit(operation, static_argnames=("options", "backend"))
        run = functools.partial(jitted, options=options, sinks=sinks)
        if fault := fault_against_xla(run, jax.device_put(arguments, device), backend):
            return f"the {operation.__name__} kernel {fault}"
    return invariance_fault(cache, score_cap, page_size, backend, device) if deterministic else None


def fault_against_xla(run: Callable[..., Any], arguments: Any, backend: Backend) -> str | None:
    try:
        found, expected = (
            np.asarray(run(*arguments, backend=version), np.float32) for version in (backend, "xla")
        )
    except Exception as error:  # The compiler and the driver raise many kinds.
        return f"failed: {first_line(error)}"
    if not (error_size := np.abs(found - expected).max()) <= TOLERANCE:
        return f"differs from XLA by {error_size:.3g}"
    return None


def sparse_prefill(
    queries: jax.Array,
    pages: jax.Array,
    table: jax.Array,
    blocks: jax.Array,
    columns: jax.Array,
    options: AttentionOptions,
    backend: Backend,
    sinks: jax.Array | None,
) -> jax.Array:
    span = Span(*jax.numpy.array([640, 700]))
    index = make_index(blocks, columns, columns[:, None] >= 0, span, options.window)
    output = sparse_prefill_attention(queries, pages, table, span, index, options, backend, sinks)
    return output[:60]


def line_masses(
    queries: jax.Array,
    pages: jax.Array,
    table: jax.Array,
    options: AttentionOptions,
    backend: Backend,
    sinks: jax.Array | None,
) -> jax.Array:
    del sinks  # The masses only rank keys, so they leave the sinks out.
    span = Span(*jax.numpy.array([640, 700]))
    return jax.numpy.stack(compute_line_masses(queries, pages, table, span, options, backend))


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("attention runs on XLA, not on the Pallas kernels: %s", reason)
