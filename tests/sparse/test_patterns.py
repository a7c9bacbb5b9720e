"""Each pattern's selection against the published algorithm in NumPy, and its attention."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxinfer.sparse import patterns
from jaxinfer.sparse.attention import Sparse
from jaxinfer.sparse.contexts import context_buckets
from jaxinfer.sparse.flexprefill import FlexPrefill
from jaxinfer.sparse.selector import (
    Budget,
    ByBudget,
    ForEveryHead,
    Kind,
    LayerHeads,
)
from jaxinfer.utils.rounding import cdiv
from pallas_kernels import Span, compute_line_masses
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
    monkeypatch.setattr(patterns, "GPU_CHUNK", 512)
    monkeypatch.setattr("pallas_kernels.line_masses.xla.CPU_CHUNK_KEYS", 512)


def prepare(case, start, size, budgets, rows=256):
    queries, pages, table, dense = make_batch(case, [start + size], [size])
    queries = np.pad(queries, ((0, rows - size), (0, 0), (0, 0)), constant_values=7)
    unused = cdiv(2000, case.page_size) - len(pages)  # so that every length has the same shapes
    table = np.pad(table[0], (0, unused))
    pages = np.concatenate([pages, np.full((unused, *pages.shape[1:]), np.nan, pages.dtype)])
    numbers = np.arange(len(budgets), dtype=np.int32)
    heads = LayerHeads(0 * numbers, numbers, np.int32(budgets))
    return (heads, queries, pages, table, Span(*np.int32([start, start + size]))), dense


def expected_masks(case, arguments, choose):
    _, queries, pages, table, (start, end) = arguments
    kv = unpaged(pages, table, end)
    for head in range(queries.shape[1]):
        head_queries = np.float64(queries[: end - start, head])
        keys, values = kv[head // case.group]
        mask = sparse.attended(choose(head, head_queries, keys, start), start, case.window)
        yield mask, sparse.probabilities(head_queries, keys, mask) @ values


def index_program(selector, case):
    attend = partial(Sparse(selector, keeps_index=True), options=case.options, backend="xla")
    return jax.jit(lambda *arguments: attend(*arguments)[1].index)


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
    index_of = index_program(selector, case)
    for start, size in [(0, 256), (1280, 256), (1280, 150), (1024, 20)]:
        arguments, _ = prepare(case, start, size, MIXED)
        index = index_of(*arguments)
        for head, (mask, _) in enumerate(expected_masks(case, arguments, choose)):
            found = sparse.mask_of(index, head, start, start + size, window)
            np.testing.assert_array_equal(found, mask, f"head {head} from {start}")
            assert (
                window or not start or mask.sum() < 0.8 * sparse.visible(start, start + size).sum()
            )


def assert_selects(case, index_of, arguments, choose):
    index = index_of(*arguments)
    for head, (mask, _) in enumerate(expected_masks(case, arguments, choose)):
        np.testing.assert_array_equal(sparse.mask_of(index, head, *arguments[-1]), mask)
    return mask.sum() / sparse.visible(*arguments[-1]).sum()


def test_tri_shape_is_dense_for_the_last_queries_of_the_prompt_and_not_of_a_segment():
    case = Case(2, 2, 16, 16, dtype="float32")
    sizes = {"sinks": 70, "local": 66, "last": 100}
    index_of = index_program(ForEveryHead(partial(patterns.tri_shape, **sizes)), case)
    densities = []
    for size, prompt_length in [(256, 1900), (256, 1560), (150, 1430)]:
        (heads, *arrays), _ = prepare(case, 1280, size, MIXED)
        heads = heads._replace(context_lengths=np.full(4, prompt_length))
        reference = partial(sparse.tri_shape, **sizes, prompt_length=prompt_length)
        densities.append(
            assert_selects(case, index_of, (heads, *arrays), lambda _, *x, f=reference: f(*x))
        )
    assert densities[0] < 0.25 < densities[1] < densities[2]


@pytest.mark.parametrize(("gamma", "tau"), [(0.6, 0.045), (1, 0.045)])
def test_flexprefill_gives_each_head_the_pattern_that_suits_it(gamma, tau):
    case = Case(2, 2, 16, 16, dtype="float32")
    index_of = index_program(FlexPrefill(gamma, tau, min_budget=200), case)
    kinds = set()

    def choose(_, *data):
        mask, is_query_aware = sparse.flexprefill(*data, gamma, tau, min_budget=200)
        kinds.add(bool(is_query_aware))
        return mask | (gamma == 1)

    for start, size in [(0, 256), (1280, 256), (1280, 150), (1024, 20)]:
        density = assert_selects(case, index_of, prepare(case, start, size, MIXED)[0], choose)
    assert kinds == {False, True}
    assert (density == 1) == (gamma == 1)


@pytest.mark.parametrize("method", [partial(by_budget, budgets=MIXED), by_threshold])
def test_a_gpus_form_selects_the_same_with_a_narrow_page_table_and_a_wide_one(method, monkeypatch):
    monkeypatch.setattr(patterns, "for_cpu", lambda: False)
    case = Case(2, 2, 16, 16, dtype="float32")
    selector, choose = method(case)
    arguments, _ = prepare(case, 768, 150, MIXED)
    *arrays, table, span = arguments
    expected = [mask for mask, _ in expected_masks(case, arguments, choose)]
    for width in (58, 125):  # the first just holds the 918 tokens
        index = index_program(selector, case)(*arrays, table[:width], span)
        found = [sparse.mask_of(index, head, *span) for head in range(len(MIXED))]
        np.testing.assert_array_equal(found, expected)


def test_context_buckets_grow_to_the_longest_context():
    assert context_buckets(131072, on_cpu=False) == [32768, 65536, 131072]
    assert context_buckets(40000, on_cpu=True) == [8192, 32768, 40000]
    assert context_buckets(4096, on_cpu=True) == [4096]


@pytest.mark.parametrize(("start", "size"), [(0, 40), (0, 256), (768, 130)])
def test_vertical_slash_finds_the_published_lines_before_widening(start, size):
    case = Case(1, 1, 16, 16, dtype="float32")
    (_, queries, pages, table, span), _ = prepare(case, start, size, MIXED[:1])

    @jax.jit
    def lines(*arrays):
        masses = compute_line_masses(*arrays, case.options)
        return patterns.strongest_lines(jax.tree.map(lambda x: x[0], masses), span.end, 90, 170)

    keys = unpaged(pages, table, span.end)[0, 0]
    expected = sparse.vertical_slash_lines(np.float64(queries[:size, 0]), keys, start, 90, 170)
    for found, wanted in zip(lines(queries, pages, table, span), expected, strict=True):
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
