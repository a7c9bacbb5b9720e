"""Every version of paged attention against float64 NumPy, on pages whose unused slots are NaN."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import (
    AttentionOptions,
    decode_attention,
    pages_shape,
    prefill_attention,
    selected_pages_attention,
    write_pages,
)
from pallas_kernels.cpu import REORDERED_SUMS
from pallas_kernels.gpu.tuning import TUNINGS
from pallas_kernels.paged_attention import xla
from tests.support.attention import (
    BACKENDS,
    HEAD_512,
    LATENT,
    SINKS,
    TOLERANCE,
    Case,
    make_batch,
    plain_attention,
    run,
)
from tests.support.gpus import FORMS, GPUS, OTHER_FORMS, needs_kernels
from tests.support.tiers import ci_runs

CASES = {
    "group 3, two kv heads": Case(group=3, kv_heads=2),
    "group 7, head 128, fp16": Case(group=7, head_size=128, dtype="float16"),
    "no grouping, small pages": Case(group=1, page_size=16),
    "window": Case(window=70, page_size=32),
    "window within a page": Case(window=5, page_size=8, group=2),
    "large pages": Case(page_size=192, group=2),
    "head 96": Case(head_size=96, group=1, window=100, page_size=16),
    "head 256, soft cap": Case(head_size=256, group=2, soft_cap=2.0),
    "sinks": SINKS,
    "fp8": Case(group=2, kv_heads=2, window=150, is_fp8=True),
    "fp8, head 256, fp16": Case(group=2, head_size=256, dtype="float16", is_fp8=True),
    "fp8, head 512": Case(group=1, head_size=512, page_size=16, is_fp8=True),
    "head 512": HEAD_512,
    "latent": LATENT,
    "head 512, window, small pages": Case(group=1, head_size=512, window=70, page_size=16),
    "latent, group 5, small pages": dataclasses.replace(LATENT, group=5, page_size=8),
}
# CI runs others that take the same paths.
ALIKE = (
    "no grouping, small pages",
    "window",
    "head 512",
    "latent",
    "fp8, head 256, fp16",
    "fp8, head 512",
)
each_case = pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=n, marks=[pytest.mark.exhaustive] * (n in ALIKE))
        for n, case in CASES.items()
    ],
)


@pytest.fixture(autouse=True)
def small_gpus(monkeypatch):
    """With three multiprocessors, a thread block runs several jobs even in a small batch."""
    for name, gpu in GPUS.items():
        monkeypatch.setitem(GPUS, name, gpu._replace(multiprocessors=3))


@pytest.fixture
def finest_splits(monkeypatch):
    """Makes the planner take its finest cut, where a small batch has one key block to an item."""
    for name, gpu in GPUS.items():
        monkeypatch.setitem(GPUS, name, gpu._replace(multiprocessors=16))
    for generation, tuning in TUNINGS.items():
        monkeypatch.setitem(TUNINGS, generation, tuning._replace(min_split_keys=64))
    monkeypatch.setattr(
        "pallas_kernels.paged_attention.plan._busiest_block_cost",
        lambda shape, num_rows, first_block, num_blocks, splits, first_item: -splits.sum(),
    )


def check_prefill(case, backend, lengths, sizes):
    queries, pages, table, expected = make_batch(case, lengths, sizes)
    padded = np.pad(queries, ((0, 5), (0, 0), (0, 0)))
    starts = np.cumsum([0, *sizes], dtype=np.int32)
    output = run(
        backend,
        lambda backend, *arrays: prefill_attention(
            *arrays, case.options, backend, sinks=case.sinks
        ),
        *(padded, pages, table, np.int32(lengths), starts),
    )
    np.testing.assert_allclose(output[: len(queries)], expected, atol=TOLERANCE[case.dtype])


def check_decode(case, backend, lengths, tokens=1, splits=None):
    live = np.array(lengths) > 0
    queries, pages, table, expected = make_batch(case, lengths, live * tokens)
    padded = np.zeros((len(lengths), tokens, *queries.shape[1:]), queries.dtype)
    padded[live] = queries.reshape(-1, *padded.shape[1:])
    output = run(
        backend,
        lambda backend, *arrays: decode_attention(
            *arrays, case.options, backend, splits, case.sinks
        ),
        *(padded, pages, table, np.int32(lengths)),
        compiler_options=REORDERED_SUMS if case.reorders_sums else None,
    )
    output = output[live].reshape(expected.shape)
    np.testing.assert_allclose(output, expected, atol=TOLERANCE[case.dtype])


def check_selected_pages(case, backend):
    """Each KV head has two full pages of its own and a shared last one. All others are NaN."""
    rng = np.random.default_rng(0)
    size = case.page_size
    lengths = np.int32([2 * size + 5, 3 * size])
    page_ids = rng.permutation(20)[: 2 * case.kv_heads * 3].reshape(2, case.kv_heads, 3)
    page_ids[:, :, -1] = page_ids[:, :1, -1]
    pages = np.full(pages_shape(20, case.kv_heads, size, case.head_size), np.nan, "bfloat16")
    queries = rng.standard_normal((2, case.group * case.kv_heads, case.head_size))
    queries = queries.astype(pages.dtype)
    expected = []
    for row, length in enumerate(lengths):
        kv = rng.standard_normal((length, case.kv_heads, 2, case.head_size)).astype(pages.dtype)
        for key, head in np.ndindex(length, case.kv_heads):
            pages[page_ids[row, head, key // size], head, :, key % size] = kv[key, head]
        expected += [plain_attention(case, np.float64(queries[row, None]), np.float64(kv))]
    output = run(
        backend,
        lambda backend, *arrays: selected_pages_attention(*arrays, case.options, backend),
        *(queries, pages, np.int32(page_ids), lengths),
    )
    np.testing.assert_allclose(output, np.concatenate(expected), atol=TOLERANCE["bfloat16"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_kv_head_reads_only_its_selected_pages(backend):
    check_selected_pages(Case(group=3, kv_heads=2), backend)


@each_case
@pytest.mark.parametrize("backend", BACKENDS)
def test_ragged_prefill(case, backend):
    check_prefill(case, backend, lengths=[130, 37, 200, 64, 0], sizes=[1, 37, 21, 2, 0])


@each_case
@pytest.mark.parametrize("backend", BACKENDS)
def test_decode(case, backend):
    check_decode(case, backend, lengths=[1, 600, 0, 64])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("splits", [pytest.param(1, marks=pytest.mark.exhaustive), 9])
@pytest.mark.parametrize(
    ("case", "tokens"), [(Case(group=7), 5), (Case(group=71), 1), (Case(window=300), 20)]
)
@pytest.mark.usefixtures("finest_splits")
def test_decode_of_several_tokens_or_tiles(case, tokens, splits, backend):
    # At 514 keys, the last split is out of sight of the first queries.
    check_decode(case, backend, lengths=[514, tokens], tokens=tokens, splits=splits)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.usefixtures("finest_splits")
def test_a_mixed_batch_with_a_split_decode_row_and_a_split_chunk(form):
    case = Case(group=3, head_size=96)
    check_prefill(case, form, lengths=[400, 200, 0, 9], sizes=[1, 25, 0, 9])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", ci_runs([SINKS], [SINKS, HEAD_512, LATENT]))
@pytest.mark.usefixtures("finest_splits")
def test_merged_splits_count_a_sink_once_and_have_every_value_column(case, form):
    check_decode(case, form, lengths=[200], tokens=2)


@pytest.mark.parametrize("form", OTHER_FORMS)
@pytest.mark.slow
def test_other_forms_of_the_kernel_with_small_pages_and_two_heads(form, request):
    case = Case(group=3, kv_heads=2, page_size=32, window=300)
    check_prefill(case, form, lengths=[330], sizes=[21])
    request.getfixturevalue("finest_splits")
    check_decode(case, form, lengths=[514], splits=2)


@pytest.mark.parametrize("form", FORMS)
def test_invariant_kernels_give_a_query_the_same_bits_in_prefill_and_decode(form, monkeypatch):
    # The interpreter's wgmma. In float32, BLAS on some CPUs rounds a row by its place in the tile.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: dtype.type(np.float64(a) @ np.float64(b)))
    case = Case(group=3, window=400)
    queries, pages, table, _ = make_batch(case, [600], [30])
    options = dataclasses.replace(case.options, batch_invariant=True)
    lengths = np.int32([600])
    prefilled = run(
        form,
        lambda backend, *arrays: prefill_attention(*arrays, options, backend),
        *(queries, pages, table, lengths, np.int32([0, 30])),
    )
    decoded = run(
        form,
        lambda backend, *arrays: decode_attention(*arrays, options, backend),
        *(queries[None, -1:], pages, table, lengths),
    )
    np.testing.assert_array_equal(decoded[0, 0], prefilled[-1])


@pytest.mark.parametrize("seed", range(6))
def test_xla_version_on_random_batches(seed):
    rng = np.random.default_rng(seed)
    window = int(rng.integers(1, 400)) if seed % 2 else None
    case = Case(3, 2, 16, int(rng.choice([1, 4, 24, 512])), window, dtype="float32")
    lengths = rng.integers(3, 700, size=11)
    sizes = np.where(rng.random(11) < 0.5, 1, rng.integers(1, lengths + 1))
    check_prefill(case, "xla", lengths, sizes)
    check_decode(case, "xla", lengths, tokens=3)


@pytest.mark.parametrize("case", [Case(group=3), Case(window=1500, dtype="float16")])
def test_xla_version_with_the_tiles_of_a_gpu(case, monkeypatch):
    monkeypatch.setattr(xla, "CPU_TILING", xla.gpu_tiling())
    check_prefill(case, "xla", lengths=[2500, 30, 1100], sizes=[600, 30, 1])
    check_decode(case, "xla", lengths=[2100, *range(70)])
    check_decode(case, "xla", lengths=[5000, 0, 3, 257], tokens=3)  # one row in several turns


@pytest.mark.parametrize("tiling", ["cpu", "invariant", "gpu"])
def test_xla_version_with_sinks_and_a_latent_cache(tiling, monkeypatch):
    tilings = {"cpu": xla.CPU_TILING, "invariant": xla.INVARIANT_CPU_TILING}
    monkeypatch.setattr(xla, "CPU_TILING", tilings.get(tiling, xla.gpu_tiling()))
    case = Case(3, 2, head_size=24, value_size=16, has_sinks=True, dtype="float32")
    check_prefill(case, "xla", lengths=[600, 30, 700, 0], sizes=[140, 30, 1, 0])
    check_decode(case, "xla", lengths=[2100, 0, *range(2, 10)], tokens=2)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("case", "tokens"),
    [
        (Case(3, 2, page_size=16, window=70, soft_cap=2.0), 2),
        (Case(1, 2, head_size=24, page_size=3, has_sinks=True, dtype="float32"), 1),
        (Case(2, head_size=32, page_size=8, is_fp8=True), 1),
        (Case(8, head_size=24, value_size=16, page_size=192, dtype="float16"), 1),
    ],
)
def test_xla_decode_in_loops(case, tokens):
    case = dataclasses.replace(case, reorders_sums=True)
    check_decode(case, "xla", lengths=[700, 0, *range(2, 10)], tokens=tokens)


def test_xla_decode_on_a_gpu_keeps_a_nan_within_its_sequence(monkeypatch):
    monkeypatch.setattr(xla, "CPU_TILING", xla.gpu_tiling())
    case = Case()
    lengths = np.int32([300, 300, 300])
    queries, pages, table, expected = make_batch(case, lengths, [1, 1, 1])
    pages[table[0, 0], :, 1, 0] = np.nan
    output = run(
        "xla",
        lambda backend, *arrays: decode_attention(*arrays, case.options, backend),
        *(queries[:, None], pages, table, lengths),
    )
    assert np.isnan(output[0]).all()
    np.testing.assert_allclose(output[1:, 0], expected[1:], atol=TOLERANCE[case.dtype])


def test_xla_temporaries_do_not_grow_with_the_context():
    def temporaries(keys):
        shapes = [(512, 8, 64), pages_shape(keys // 16, 2, 16, 64)]
        floats = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        integers = [
            jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(4, keys // 16), (4,), (5,)]
        ]
        attend = jax.jit(lambda *arrays: prefill_attention(*arrays, AttentionOptions(1.0)))
        return attend.lower(*floats, *integers).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(1 << 17) < 1.1 * temporaries(1 << 10)


@pytest.mark.parametrize("stored", ["bfloat16", "uint16"])
def test_write_pages_fills_the_named_slots_and_drops_padding(stored):
    keys = jnp.arange(1, 4, dtype=jnp.bfloat16)[:, None, None] * jnp.ones((2, 8), jnp.bfloat16)
    empty = jnp.zeros(pages_shape(3, 2, 4, 8), stored)
    pages = write_pages(empty, keys, -keys, jnp.array([2, 0, 3]), jnp.array([1, 3, 0]))
    expected = np.zeros(empty.shape)
    expected[2, :, 0, 1] = 1
    expected[2, :, 1, 1] = -1
    expected[0, :, 0, 3] = 2
    expected[0, :, 1, 3] = -2
    np.testing.assert_array_equal(np.asarray(pages).view(jnp.bfloat16).astype(float), expected)


def test_a_latent_cache_stores_only_keys():
    keys = jnp.full((1, 1, 8), 5, jnp.bfloat16)
    empty = jnp.zeros(pages_shape(2, 1, 4, 8, has_values=False), jnp.bfloat16)
    slot = jnp.array([1]), jnp.array([2])
    np.testing.assert_array_equal(
        write_pages(empty, keys, None, *slot), empty.at[1, 0, 0, 2].set(5)
    )
    with pytest.raises(ValueError, match="takes no values"):
        write_pages(empty, keys, keys, *slot)
    with pytest.raises(ValueError, match="needs a value_size"):
        decode_attention(keys[None], empty, jnp.array([[1]]), jnp.array([3]), AttentionOptions(1.0))


def test_write_pages_takes_equal_writes_to_one_slot():
    """The invariance probe computes one token in several rows."""
    keys = jnp.full((3, 2, 8), 5, jnp.bfloat16)
    empty = jnp.zeros(pages_shape(2, 2, 4, 8), jnp.bfloat16)
    pages = write_pages(empty, keys, keys, jnp.array([1, 1, 1]), jnp.array([2, 2, 2]))
    np.testing.assert_array_equal(pages, empty.at[1, :, :, 2].set(5))


@needs_kernels
@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (Case(dtype="float32"), "float32"),
        (Case(head_size=80), "80"),
        (Case(page_size=4), "not 4"),
        (Case(value_size=32), r"latent.*not \(64, 32\)"),
        (Case(head_size=576), "not 576"),
    ],
)
def test_kernels_refuse_what_they_cannot_do(case, cause):
    queries, pages, table, _ = make_batch(case, [3], [1])
    with pytest.raises(ValueError, match=cause):
        decode_attention(queries[None], pages, table, np.int32([3]), case.options, "interpret")


@needs_kernels
def test_race_detection_sees_a_missing_fence(monkeypatch):
    monkeypatch.setattr("jax.experimental.pallas.mosaic_gpu.commit_smem", lambda: None)
    with pytest.raises(RuntimeError, match=r"(?i)\brace\b"):
        # A thread block's second job refills the stage whose unused values its first one cleared.
        check_decode(Case(), "hopper", lengths=[10] * 7)


@needs_kernels
def test_a_delayed_wgmma_shows_a_stage_that_is_refilled_under_a_wgmma(monkeypatch):
    from pallas_kernels.gpu.wgmma_attention import WgmmaBlock

    wait = WgmmaBlock._await
    release = WgmmaBlock._release
    waits = []

    def wait_and_release_the_last(block, step, k_or_v, consumer):
        waits.append(k_or_v)
        if k_or_v and waits.count(k_or_v) > 1:  # in the loop, where the last values are in use
            release(block, step - 1, k_or_v)
        wait(block, step, k_or_v, consumer)

    monkeypatch.setattr(WgmmaBlock, "_await", wait_and_release_the_last)
    monkeypatch.setattr(WgmmaBlock, "_release", lambda *given: given[2] or release(*given))
    check_decode(Case(), "hopper", lengths=[192], splits=1)
    waits.clear()
    with pytest.raises(Exception, match=r"(?i)\brace\b|Not equal"):
        check_decode(Case(), "late wgmma", lengths=[192], splits=1)


@needs_kernels
def test_interpreted_devices_do_not_disturb_each_other():
    # Unequal work, so that some devices finish a block while others are in the middle of one.
    case = Case()
    lengths = [300, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 200]
    queries, pages, table, expected = make_batch(case, lengths, [1] * len(lengths))
    rows = jax.P("rows")
    whole = jax.P()
    attend = jax.shard_map(
        lambda *arrays: decode_attention(*arrays, case.options, "interpret", splits=1),
        mesh=jax.sharding.Mesh(jax.devices()[:4], "rows"),
        in_specs=(rows, whole, rows, rows),
        out_specs=rows,
        check_vma=False,
    )
    output = jax.jit(attend)(queries[:, None], pages, table, np.int32(lengths))
    np.testing.assert_allclose(np.float64(output[:, 0]), expected, atol=TOLERANCE[case.dtype])
