"""Sparse attention against float64 NumPy under the same mask, with NaN in the unused slots."""

import jax
import numpy as np
import pytest

from pallas_kernels import BLOCK, Span, attended_pairs, make_index, sparse_prefill_attention
from pallas_kernels.sparse_attention import xla
from tests.support import sparse
from tests.support.attention import BACKENDS, TOLERANCE, Case, make_batch, run, unpaged
from tests.support.gpus import OTHER_FORMS

CASES = {
    "group 2, two kv heads": Case(group=2, kv_heads=2),
    "window, small pages, fp16": Case(group=1, window=200, page_size=32, dtype="float16"),
    "head 256, soft cap, large pages": Case(group=1, head_size=256, soft_cap=2.0, page_size=128),
    "sinks": Case(group=2, has_sinks=True),
    "fp8": Case(group=1, is_fp8=True),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def random_segment(case, start, size, columns=70, share=0.3, seed=0):
    """Returns the operation's arguments, and for each head the mask that they stand for."""
    rng = np.random.default_rng(seed)
    end = start + size
    queries, pages, table, _ = make_batch(case, [end], [size], seed)
    queries = np.pad(queries, ((0, -size % BLOCK + BLOCK), (0, 0), (0, 0)))
    shape = queries.shape[1], len(queries) // BLOCK
    blocks = rng.random((*shape, end // BLOCK + 2)) < share
    # Some repeat, and some lie outside the sequence.
    named = rng.integers(-5, end + 5, (shape[0], columns))
    named = np.concatenate([named, named[:, :3]], axis=1)
    used = (rng.random((*shape, columns)) < 0.8)[..., [*range(columns), *range(min(columns, 3))]]
    span = Span(*np.int32([start, end]))
    index = jax.jit(make_index, static_argnums=4)(blocks, named, used, span, case.window)

    masks = []
    for head_blocks, head_columns, head_column_mask in zip(blocks, named, used, strict=True):
        selected = head_blocks.repeat(BLOCK, axis=1)[:, :end]
        selected |= np.array([np.isin(range(end), head_columns[row]) for row in head_column_mask])
        masks.append(sparse.attended(selected.repeat(BLOCK, axis=0)[:size], start, case.window))
    return (queries, pages, table[0], span, index), masks


def check(case, backend, start, size, **choices):
    arguments, masks = random_segment(case, start, size, **choices)
    queries, pages, table, span, index = arguments
    output = run(
        backend,
        lambda backend, *arrays: sparse_prefill_attention(
            *arrays, case.options, backend, case.sinks
        ),
        *arguments,
    )
    kv = unpaged(pages, table, span.end)
    for head, mask in enumerate(masks):
        np.testing.assert_array_equal(sparse.mask_of(index, head, *span, case.window), mask)
        keys, values = kv[head // case.group]
        sink = case.sinks[head] if case.has_sinks else -np.inf
        head_queries = np.float64(queries[:size, head])
        weights = sparse.probabilities(head_queries, keys, mask, case.soft_cap, sink)
        np.testing.assert_allclose(
            output[:size, head], weights @ values, atol=TOLERANCE[case.dtype]
        )
    pairs = jax.jit(attended_pairs, static_argnums=2)(index, span, case.window)
    assert pairs.tolist() == [mask.sum() for mask in masks]


@each_case
@pytest.mark.parametrize("backend", BACKENDS)
def test_any_index_gives_dense_attention_under_its_mask(case, backend):
    check(case, backend, start=320, size=100)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_head_of_512_is_attended_in_two_parts(backend):
    check(Case(group=1, head_size=512, window=200, page_size=16), backend, start=320, size=100)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_empty_selection_still_attends_each_blocks_own_keys(backend):
    check(Case(group=1), backend, start=64, size=1, columns=0, share=0)


@pytest.mark.parametrize("seed", range(4))
def test_xla_version_on_random_segments(seed, monkeypatch):
    if seed == 3:
        monkeypatch.setattr(xla, "CPU_TILING", xla.gpu_tiling())
    rng = np.random.default_rng(seed)
    window = [None, 30, 500, 129][seed]
    case = Case(3, 2, 16, [1, 24, 4, 512][seed], window, dtype="float32")
    start = BLOCK * int(rng.integers(seed, 12))
    size = int(rng.integers(200, 500))
    check(case, "xla", start, size, columns=int(rng.integers(600)), seed=seed)


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_other_forms_of_the_kernel_with_two_heads(form):
    check(Case(group=2), form, start=192, size=50)
