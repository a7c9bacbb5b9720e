"""The line masses against float64 NumPy, with NaN in the slots that the segment cannot see."""

import numpy as np
import pytest

from pallas_kernels import BLOCK, Span, compute_line_masses
from tests.support import sparse
from tests.support.attention import BACKENDS, Case, make_batch, run, unpaged
from tests.support.gpus import OTHER_FORMS

CASES = {
    "group 2, two kv heads": Case(group=2, kv_heads=2),
    "window, small pages, fp16": Case(group=1, window=150, page_size=16, dtype="float16"),
    "head 256, soft cap, large pages": Case(group=1, head_size=256, soft_cap=2.0, page_size=128),
    "fp8": Case(group=1, is_fp8=True),
}


@pytest.fixture(autouse=True)
def several_splits_of_keys(monkeypatch):
    monkeypatch.setattr("pallas_kernels.line_masses.xla.CPU_CHUNK_KEYS", 128)
    monkeypatch.setattr("pallas_kernels.line_masses.mosaic.TILES_PER_SPLIT", 2)


def random_segment(case, start, size, spare_pages=2):
    queries, pages, table, _ = make_batch(case, [start + size], [size])
    queries = np.pad(queries, ((0, -size % BLOCK), (0, 0), (0, 0)), constant_values=np.nan)
    return (
        queries,
        pages,
        np.pad(table[0], (0, spare_pages)),
        Span(*np.int32([start, start + size])),
    )


def masses_of(case, backend, arguments):
    return run(
        backend,
        lambda backend, *arrays: compute_line_masses(*arrays, case.options, backend),
        *arguments,
    )


def check(case, backend, start, size):
    arguments = random_segment(case, start, size)
    assert_right(case, arguments, masses_of(case, backend, arguments))


def assert_right(case, arguments, found):
    queries, pages, table, (start, end) = arguments
    columns, diagonals = found
    assert columns.shape[1] % BLOCK == 0
    assert not found[..., end:].any()
    for head in range(queries.shape[1]):
        keys, _ = unpaged(pages, table, end)[head // case.group]
        head_queries = np.float64(queries[: end - start, head])
        by_column, by_offset = sparse.line_masses(
            head_queries, keys, start, case.window, case.soft_cap
        )
        np.testing.assert_allclose(columns[head, :end], by_column, rtol=1e-4, atol=1e-7)
        np.testing.assert_allclose(diagonals[head, :end], by_offset, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_columns_and_diagonals_sum_the_last_queries_attention(case, backend):
    check(case, backend, start=256, size=100)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("start", [0, 320])
def test_a_segment_of_fewer_than_64_queries_counts_only_its_own(backend, start):
    check(Case(group=1, window=100), backend, start, size=9)


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_other_forms_of_the_kernel(form):
    check(Case(group=1, page_size=32), form, start=128, size=70)


@pytest.mark.parametrize("page_size", [1, 24, 512])
def test_xla_version_takes_any_page_size(page_size):
    check(Case(3, 2, 16, page_size, dtype="float32"), "xla", start=384, size=200)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_wider_page_table_changes_no_bit(backend):
    case = Case(group=1)
    narrow = masses_of(case, backend, random_segment(case, 128, 70, spare_pages=0))
    wide = masses_of(case, backend, random_segment(case, 128, 70, spare_pages=9))
    np.testing.assert_array_equal(wide[..., : narrow.shape[2]], narrow)
