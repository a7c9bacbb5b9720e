"""Checks each attention kernel against XLA in float32. Repeats must give the same bits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxinfer.utils.rounding import cdiv
from pallas_kernels import (
    BLOCK,
    Span,
    compute_line_masses,
    decode_attention,
    make_index,
    prefill_attention,
    selected_pages_attention,
    sparse_prefill_attention,
    why_not_on,
)
from scripts.gpu.check import Rows
from scripts.gpu.check.batches import Batch, Heads, kernel_backend, random_batch

CASES = {
    "llama": Heads(),
    "group 7, fp16": Heads(7, 4, dtype="float16"),
    "head 64, pages of 16": Heads(3, 3, 64, 16),
    "head 96, window, pages of 8": Heads(1, 4, 96, 8, window=700),
    "head 256, soft cap, pages of 128": Heads(2, 2, 256, 128, window=1500, soft_cap=2.0),
    "sinks": Heads(8, 8, 64, has_sinks=True),
    "sinks, window": Heads(8, 8, 64, window=128, has_sinks=True),
    "head 512": Heads(8, 2, 512),
    "latent": Heads(20, 1, 576, value_size=512),
}
TOY_CASES = {"toy": Heads(2, 1, 64)}
FP8_CASES = ("llama", "head 256, soft cap, pages of 128", "toy")
LENGTHS = [9000, 37, 2500, 64, 4097, 1]
SMALL_STEPS = [(1, 1), (16, 1), (256, 1), (8, 5), (1, 150)]  # sequences, and the tokens of each
MAX_ERROR = {"bfloat16": 1e-2, "float16": 2e-3}  # It is relative to the norm of a token's output.


def decode(toy: bool) -> Rows:
    lengths = [130, 9] if toy else LENGTHS
    for name, heads in _cases(toy):
        queries, *cache, _ = random_batch(heads, lengths, [1] * len(lengths))
        yield {"name": name} | _compare(heads, toy, decode_attention, queries[:, None], *cache)


def prefill(toy: bool) -> Rows:
    lengths = [130, 9] if toy else LENGTHS
    query_lengths = [20, 1] if toy else [1, 37, 2100, 2, 300, 1]
    for name, heads in _cases(toy):
        batch = random_batch(heads, lengths, query_lengths)
        yield {"name": name} | _compare(heads, toy, prefill_attention, *batch)


def invariant(toy: bool) -> Rows:
    for name, heads in _cases(toy):
        heads = heads._replace(batch_invariant=True)
        # A chunk of so many tiles is not split, while a few decodes are. It crosses the position
        # where segments first double in length.
        length, size = (1030, 16) if toy else (18500, 4096)
        batch = random_batch(heads, [length], [size])
        row = {"name": name} | _compare(heads, toy, prefill_attention, *batch)
        row["invariant"] = _has_the_same_bits_in_small_steps(heads, toy, batch)
        yield row | {"ok": row["ok"] and row["invariant"]}


def sparse(toy: bool) -> Rows:
    for name, heads in _cases(toy):
        if heads.value_size is None:
            yield {"name": name} | _compare(heads, toy, _sparse_attention, *_segment(heads, toy))


def line_masses(toy: bool) -> Rows:
    for name, heads in _cases(toy):
        if heads.value_size is None and not heads.has_sinks:
            *arrays, _ = _segment(heads, toy)
            yield {"name": name} | _compare(heads, toy, _line_masses_by_head, *arrays)


def kv_cache(toy: bool) -> Rows:
    """Checks each kernel on an FP8 cache, and the decode of pages that each KV head selects."""
    lengths = [130, 9] if toy else LENGTHS
    for name, heads in _cases(toy):
        if name not in FP8_CASES:
            continue
        fp8 = heads._replace(is_fp8=True)
        queries, *cache, _ = random_batch(fp8, lengths, [1] * len(lengths))
        *segment, index = _segment(fp8, toy)
        runs: dict[str, tuple[Any, ...]] = {
            "decode": (decode_attention, queries[:, None], *cache),
            "prefill": (prefill_attention, *random_batch(fp8, lengths[:1], [lengths[0] // 4])),
            "sparse": (_sparse_attention, *segment, index),
            "line masses": (_line_masses_by_head, *segment),
        }
        for kernel, run in runs.items():
            yield {"name": f"{name}, FP8 {kernel}"} | _compare(fp8, toy, *run)

    _, heads = _cases(toy)[0]
    count = 2 if toy else 32
    queries, pages, table, _, _ = random_batch(heads, [4 * count * heads.page_size] * 3, [1] * 3)
    by_head = np.repeat(np.asarray(table)[:, None], heads.kv_heads, axis=1)
    page_ids = np.random.default_rng(0).permuted(by_head, axis=2)[..., :count]
    selected = queries, pages, page_ids, count * heads.page_size - np.int32([0, 1, 40])
    yield {"name": "selected pages"} | _compare(heads, toy, _selected_pages, *selected)


def _line_masses_by_head(*arrays: Any, sinks: None, **settings: Any) -> jax.Array:
    return jax.numpy.concatenate(compute_line_masses(*arrays, **settings))


def _selected_pages(*arrays: Any, sinks: None, **settings: Any) -> jax.Array:
    return selected_pages_attention(*arrays, **settings)


def _cases(toy: bool) -> list[tuple[str, Heads]]:
    """Returns the cases for which this GPU has enough shared memory."""
    if toy:
        return list(TOY_CASES.items())
    device = jax.devices()[0]
    # A GPU that takes no kernel at all runs every case, so that the failures say so.
    reason = why_not_on(device)
    return [case for case in CASES.items() if why_not_on(device, case[1].size) == reason]


def _has_the_same_bits_in_small_steps(heads: Heads, toy: bool, batch: Batch) -> bool:
    """Computes tokens of the batch's one chunk again, as decodes, with drafts, and in chunks."""
    settings: dict[str, Any] = {"options": heads.options, "backend": kernel_backend(toy)}
    prefill = jax.jit(partial(prefill_attention, sinks=heads.sinks, **settings))
    decode = jax.jit(partial(decode_attention, sinks=heads.sinks, **settings))
    whole = np.asarray(prefill(*batch))
    length = int(batch.lengths[0])
    rng = np.random.default_rng(0)
    for sequences, tokens in [(1, 1)] if toy else SMALL_STEPS:
        lengths = rng.integers(length - len(whole) + tokens, length + 1, sequences, np.int32)
        # These count back from the chunk's end.
        rows = lengths[:, None] - length + np.arange(-tokens, 0)
        cache = batch.pages, np.repeat(batch.page_table, sequences, axis=0), lengths
        if tokens < 8:
            output = decode(batch.queries[rows], *cache)
        else:
            output = prefill(batch.queries[rows.ravel()], *cache, tokens * np.arange(sequences + 1))
        if np.asarray(output).tobytes() != whole[rows].tobytes():
            return False
    return True


def _segment(heads: Heads, toy: bool) -> tuple[Any, ...]:
    """Returns a segment that ends within a block, with random blocks and columns."""
    start, size, num_columns = (128, 70, 9) if toy else (8192, 1000, 300)
    queries, pages, table, _, _ = random_batch(heads, [start + size], [size])
    rng = np.random.default_rng(0)
    span = Span(*np.int32([start, start + size]))
    shape = queries.shape[1], cdiv(size, BLOCK)
    blocks = rng.random((*shape, cdiv(start + size, BLOCK))) < 0.2
    columns = np.stack([rng.permutation(span.end)[:num_columns] for _ in blocks])
    choice = blocks, columns, rng.random((*shape, num_columns)) < 0.8
    index = jax.jit(partial(make_index, window=heads.window))(*choice, span)
    return queries, pages, table[0], span, index


def _sparse_attention(queries: jax.Array, *arrays: Any, **settings: Any) -> jax.Array:
    padded = jax.numpy.pad(queries, ((0, -len(queries) % BLOCK), (0, 0), (0, 0)))
    return sparse_prefill_attention(padded, *arrays, **settings)[: len(queries)]


def _compare(
    heads: Heads, toy: bool, operation: Callable[..., jax.Array], *arrays: Any
) -> dict[str, Any]:
    """Return the kernel's worst relative error, and whether its repeats gave the same bits."""
    operation = partial(operation, options=heads.options, sinks=heads.sinks)

    def exact(queries: jax.Array, pages: jax.Array, *rest: Any) -> jax.Array:
        pages = pages if heads.is_fp8 else pages.astype("float32")
        return operation(queries.astype("float32"), pages, *rest, backend="xla")

    kernel = jax.jit(partial(operation, backend=kernel_backend(toy)))
    output, *repeats = (np.asarray(kernel(*arrays)) for _ in range(2 if toy else 10))
    expected = np.asarray(jax.jit(exact)(*arrays)).reshape(len(output), -1)
    errors = np.linalg.norm(np.float32(output).reshape(expected.shape) - expected, axis=1)
    error = float((errors / np.linalg.norm(expected, axis=1)).max())
    is_repeatable = all(repeat.tobytes() == output.tobytes() for repeat in repeats)
    return {
        "error": error,
        "repeats": is_repeatable,
        "ok": is_repeatable and error < MAX_ERROR[heads.dtype],
    }
