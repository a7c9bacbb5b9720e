"""Each pattern's selection against the published algorithm in NumPy, and its attention."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxinfer.sparse import patterns
from jaxinfer.sparse.attention import Sparse
from jaxinfer.sparse.head import Head
from jaxinfer.sparse.selector import (
    Budget,
    ByBudget,
    ForEveryHead,
    Kind,
    LayerHeads,
    read_segment,
    select,
)
from pallas_kernels import AttentionOptions, Span
from tests.support import sparse
from tests.support.attention import BACKENDS, TOLERANCE, Case, make_batch, run, unpaged

REFERENCES = {
    Kind.VERTICAL_SLASH: sparse.vertical_slash,
    Kind.A_SHAPE: sparse.a_shape,
    Kind.BLOCK_SPARSE: lambda *data, window: sparse.block_sparse(*data[:-1], window),
}
MIXED = [
    Budget(Kind.VERTICAL_SLASH, 70, 103),
    Budget(Kind.A_SHAPE, 70, 66),
    Budget(Kind.BLOCK_SPARSE, 3),
    Budget(Kind.VERTICAL_SLASH, 0, 0),
]


@pytest.fixture(autouse=True)
def several_chunks_of_keys(monkeypatch):
    monkeypatch.setattr(patterns, "CPU_CHUNK", 512)


def prepare(case, start, size, budgets, rows=256):
    queries, pages, table, dense = make_batch(case, [start + size], [size])
    queries = np.pad(queries, ((0, rows - size), (0, 0), (0, 0)), constant_values=7)
    unused = -(-2000 // case.page_size) - len(pages)  # so that every length has the same shapes
    table = np.pad(table[0], (0, unused))
    pages = np.concatenate([pages, np.full((unused, *pages.shape[1:]), np.nan, pages.dtype)])
    numbers = np.arange(len(budgets), dtype=np.int32)
    heads = LayerHeads(0 * numbers, numbers, np.int32(budgets))
    return (heads, queries, pages, table, Span(*np.int32([start, start + size]))), dense


def expected_masks(case, arguments, choose):
    _, queries, pages, table, (start, end) = arguments
    kv = unpaged(pages, table, end)
    for head in range(queries.shape[1]):
        own, (keys, values) = np.float64(queries[: end - start, head]), kv[head // case.group]
        mask = sparse.attended(choose(head, own, keys, start), start, case.window)
        yield mask, sparse.probabilities(own, keys, mask) @ values


def by_budget(case, budgets):
    def choose(head, *data):
        kind, *sizes = budgets[head]
        return REFERENCES[kind](*data, *sizes, window=case.window)

    return ByBudget.for_any_of(budgets), choose


def by_threshold(case, threshold=0.6, stride=8):
    selector = ForEveryHead(partial(patterns.xattention, threshold=threshold, stride=stride))
    return selector, lambda _, *data: sparse.xattention(*data, threshold, stride, case.window)


@pytest.mark.parametrize("window", [None, 500])
@pytest.mark.parametrize("method", [partial(by_budget, budgets=MIXED), by_threshold])
def test_selection_is_the_published_one(method, window):
    case = Case(2, 2, 16, 16, window, dtype="float32")
    selector, choose = method(case)

    @jax.jit
    def index_of(heads, *arrays):
        return select(selector, read_segment(*arrays, window), heads, case.options)

    for start, size in [(0, 256), (1280, 256), (1280, 150), (1024, 20)]:
        arguments, _ = prepare(case, start, size, MIXED)
        index = index_of(*arguments)
        for head, (mask, _) in enumerate(expected_masks(case, arguments, choose)):
            found = sparse.mask_of(index, head, start, start + size, window)
            np.testing.assert_array_equal(found, mask, f"head {head} from {start}")
            assert (
                window or not start or mask.sum() < 0.8 * sparse.visible(start, start + size).sum()
            )


@pytest.mark.parametrize(("start", "size"), [(0, 40), (0, 256), (768, 130)])
def test_vertical_slash_finds_the_published_lines_before_widening(start, size):
    rng, end = np.random.default_rng(0), start + size
    queries, keys = np.zeros((256, 16), np.float32), np.zeros((1024, 16), np.float32)
    queries[:size], keys[:end] = 2 * rng.standard_normal((size, 16)), rng.standard_normal((end, 16))

    @jax.jit
    def lines(*arrays):
        head = Head(*arrays, 0, 0, AttentionOptions(0.25))
        return patterns.strongest_lines(head, 90, 170)

    expected = sparse.vertical_slash_lines(np.float64(queries[:size]), keys[:end], start, 90, 170)
    for found, wanted in zip(lines(queries, keys, start, end), expected, strict=True):
        assert set(np.flatnonzero(found)) == set(wanted)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("method", "case"),
    [
        (partial(by_budget, budgets=MIXED), Case(2, 2, window=400, dtype="float16")),
        (partial(by_threshold, threshold=0.4, stride=4), Case(2, 1, dtype="float16")),
    ],
)
def test_each_pattern_gives_dense_attention_under_its_mask(method, case, backend):
    selector, choose = method(case)
    arguments, _ = prepare(case, 512, 90, MIXED[: case.group * case.kv_heads], rows=128)
    attend = partial(Sparse(selector), options=case.options)
    output = run(backend, lambda backend, *arrays: attend(*arrays, backend=backend)[0], *arguments)
    for head, (_, expected) in enumerate(expected_masks(case, arguments, choose)):
        np.testing.assert_allclose(output[:90, head], expected, atol=TOLERANCE[case.dtype])


@pytest.mark.parametrize("threshold", [None, 1.0])
def test_a_full_budget_is_dense(threshold):
    case = Case(2, 2, 16, 16, dtype="float32")
    full = [
        Budget(Kind.VERTICAL_SLASH, 9999, 0),
        Budget(Kind.VERTICAL_SLASH, 0, 9999),
        Budget(Kind.A_SHAPE, 0, 9999),
        Budget(Kind.BLOCK_SPARSE, 999),
    ]
    selector, _ = by_threshold(case, threshold) if threshold else by_budget(case, full)
    arguments, dense = prepare(case, 768, 200, full)
    attend = partial(Sparse(selector, True), options=case.options, backend="xla")
    output, measures = jax.jit(attend)(*arguments)
    np.testing.assert_allclose(output[:200], dense, atol=TOLERANCE[case.dtype])
    assert measures.pairs.tolist() == [sparse.visible(768, 968).sum()] * 4
    np.testing.assert_allclose(measures.mass, 1, atol=1e-5)
