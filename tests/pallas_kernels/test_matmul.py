"""The matmuls against float64 NumPy. The kernel is interpreted here, not run."""

from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels import (
    BITS,
    PackedMatrices,
    grouped_matmul,
    matmul,
    pack_codes,
    sort_into_tiles,
    sum_rows,
)
from pallas_kernels.matmuls import xla
from tests.support import gpus

# The values of the OCP's E2M1 codes.
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_matrices(coding, inputs, outputs, group, zeros, dtype, stack=1):
    """The device's form, and the weights that it stands for."""
    rng = np.random.default_rng(0)
    if coding is None:
        dense = rng.standard_normal((stack, inputs, outputs)).astype(jnp.dtype(dtype))
        return dense, dense.astype(float)
    bits = BITS[coding]
    codes = rng.integers(1 << bits, size=(stack, inputs, outputs), dtype=np.uint8)
    by_group = (stack, inputs // group, outputs)
    scales = rng.uniform(-2, 2, by_group) / (1 << bits)
    scales = scales.astype(jnp.dtype("float32" if coding == "float8" else dtype))
    points = rng.integers((1 << bits) + 1, size=by_group).astype(scales.dtype) if zeros else None
    if coding == "float8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
        codes[..., 0] &= 0x87  # One output has only subnormal weights, which others would hide.
        scales[..., 0] *= 1000
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(float)
    elif coding == "mxfp4":
        values = E2M1[codes]
    else:
        values = codes - (np.repeat(points.astype(float), group, 1) if zeros else 2.0 ** (bits - 1))
    words = np.stack([pack_codes(matrix, bits) for matrix in codes])
    weights = values * np.repeat(scales.astype(float), group, axis=1)
    return PackedMatrices(words, scales, points, coding), weights


def as_multiplied(weights, group, dtype, backend):
    """The kernel rounds each weight once, unless a whole stage shares its scale."""
    if backend == "xla" or group == np.gcd(weights.shape[1], 128):
        return weights
    return weights.astype(np.float32).astype(jnp.dtype(dtype)).astype(float)


def normal(tokens, inputs, dtype):
    return np.random.default_rng(1).standard_normal((tokens, inputs)).astype(jnp.dtype(dtype))


def check(coding, tokens, inputs, outputs, group, zeros, dtype, backend="xla", **options):
    matrices, weights = random_matrices(coding, inputs, outputs, group, zeros, dtype)
    x = normal(tokens, inputs, dtype)
    found = jax.jit(partial(matmul, backend=backend, **options))(x, matrices)
    expected = x.astype(float) @ as_multiplied(weights, group, dtype, backend)[0]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-4)


def check_grouped(coding, dtype, backend, width=192, result_dtype="float32"):
    """Matrix 1 is empty, 2 has every token and so three tiles, and some choices have no matrix."""
    group = 32 if coding == "mxfp4" else 64
    matrices, weights = random_matrices(coding, width, 2 * width, group, coding == "int4", dtype, 5)
    rng = np.random.default_rng(2)
    choices = np.stack([np.full(20, 2), rng.choice([-1, 0, 3, 4, 5], 20)], axis=1)
    shares = rng.random((20, 2), np.float32)
    bias = normal(5, 2 * width, dtype)
    x = normal(20, width, dtype)

    @jax.jit
    def run(x, matrices, bias):
        groups = sort_into_tiles(jnp.asarray(choices), 5, tile_rows=8)
        options = {"bias": bias, "gate": lambda gate, up: jax.nn.silu(gate) * up}
        y = grouped_matmul(
            groups.gather(x), matrices, groups.tiles, backend, result_dtype=result_dtype, **options
        )
        return groups.combine(y, shares)

    weights = as_multiplied(weights, group, dtype, backend)
    terms = np.zeros((20, 2, width))
    for (token, choice), matrix in np.ndenumerate(choices):
        if 0 <= matrix < 5:
            y = x[token].astype(float) @ weights[matrix] + bias[matrix].astype(float)
            gate, up = np.split(y, 2)
            terms[token, choice] = shares[token, choice] * gate / (1 + np.exp(-gate)) * up
    expected = terms.sum(axis=1)
    size = np.abs(terms).sum(axis=1)
    error = np.abs(run(x, matrices, bias) - expected)
    np.testing.assert_array_less(error, 2e-3 + max(1e-4, float(jnp.finfo(result_dtype).eps)) * size)


def check_row_invariance(coding, backend):
    """With so many inputs, the default splits them for 1 and 16 rows, and not for 300."""
    matrices, weights = random_matrices(coding, 1024, 128, 128, False, "bfloat16")
    x = normal(300, 1024, "bfloat16")
    run = jax.jit(partial(matmul, backend=backend, batch_invariant=True))
    whole = np.asarray(run(x, matrices))
    np.testing.assert_allclose(whole, x.astype(float) @ weights[0], rtol=1e-5, atol=2e-4)
    for rows in (slice(299, 300), slice(101, 117)):
        np.testing.assert_array_equal(run(x[rows], matrices), whole[rows])


@pytest.mark.parametrize(
    ("coding", "tokens", "group", "zeros", "dtype"),
    [
        ("int4", 1, 128, False, "bfloat16"),
        ("int4", 5, 4, True, "float32"),
        ("int8", 3, 32, True, "float16"),
        ("float8", 2, 64, False, "float32"),
        ("mxfp4", 2, 32, False, "bfloat16"),
    ],
)
def test_xla_with_panels_that_do_not_divide_the_outputs(
    coding, tokens, group, zeros, dtype, monkeypatch
):
    monkeypatch.setattr(xla, "CPU_PANEL", 256 * 128)
    check(coding, tokens, 256, 320, group, zeros, dtype)


@pytest.mark.parametrize("form", gpus.FORMS)
@pytest.mark.parametrize(
    ("coding", "tokens", "inputs", "outputs", "group", "zeros", "dtype", "splits"),
    [
        pytest.param("int4", 1, 1280, 128, 128, False, "bfloat16", 1, id="the ring wraps"),
        pytest.param("int4", 9, 640, 64, 32, True, "float16", 3, id="uneven splits in fp16"),
        pytest.param("int4", 130, 192, 64, 16, True, "bfloat16", None, id="two tiles of tokens"),
        pytest.param("int8", 3, 128, 192, 64, True, "bfloat16", 4, id="eight bits"),
        pytest.param("float8", 40, 256, 128, 128, False, "bfloat16", 2, id="float8"),
        pytest.param(None, 8, 128, 8, 64, False, "bfloat16", 1, id="a narrow router"),
    ],
)
def test_kernel(coding, tokens, inputs, outputs, group, zeros, dtype, splits, form, monkeypatch):
    monkeypatch.delattr(xla, "matmul")
    with gpus.checked_as(form) as backend:
        check(coding, tokens, inputs, outputs, group, zeros, dtype, backend=backend, splits=splits)


@pytest.mark.parametrize("form", gpus.OTHER_FORMS)
def test_other_forms_of_the_kernel_in_fp16(form, monkeypatch):
    monkeypatch.delattr(xla, "matmul")
    with gpus.checked_as(form) as backend:
        check("int4", 3, 1280, 64, 64, True, "float16", backend=backend, splits=1)


@pytest.mark.parametrize("coding", [None, "int4", "float8", "mxfp4"])
def test_grouped_on_xla(coding):
    check_grouped(coding, "bfloat16", "xla")


@pytest.mark.parametrize("form", gpus.FORMS)
@pytest.mark.parametrize(("coding", "dtype"), [(None, "float16"), ("mxfp4", "bfloat16")])
def test_grouped_kernel(coding, dtype, form, monkeypatch):
    monkeypatch.delattr(xla, "grouped_matmul")
    with gpus.checked_as(form) as backend:
        check_grouped(coding, dtype, backend, width=64)


@gpus.needs_kernels
def test_a_thread_block_runs_many_jobs_in_several_bands(monkeypatch):
    from pallas_kernels.gpu.architecture import Gpu
    from pallas_kernels.gpu.tuning import TUNINGS, tuned

    monkeypatch.setitem(gpus.GPUS, "small", Gpu(9, 1))
    monkeypatch.setattr("pallas_kernels.matmuls.blocking.BAND_TILES", 2)
    with gpus.checked_as("small") as backend, tuned(TUNINGS[9]._replace(matmul_tile_rows=8)):
        check(None, 40, 192, 256, 64, False, "bfloat16", backend=backend, splits=1)


def test_xla_is_batch_invariant_in_fixed_blocks():
    check_row_invariance(None, "xla")


@pytest.mark.parametrize(("tokens", "tile_rows"), [(1, 8), (40, 8), (256, 24), (300, 16)])
@pytest.mark.parametrize("skew", [0, 3, 50])
def test_every_pair_gets_a_row_in_a_tile_of_its_matrix(tokens, tile_rows, skew, monkeypatch):
    """Matrices 7 and 8 are on another device. With the largest skew, all tokens choose alike."""
    monkeypatch.setattr("pallas_kernels.matmuls.groups.for_cpu", lambda: False)
    rng = np.random.default_rng(tokens)
    choices = np.argsort(rng.random((tokens, 9)) + skew * rng.random(9))[:, :3]
    groups = sort_into_tiles(jnp.asarray(choices), 7, tile_rows)
    is_here = choices < 7
    rows = np.asarray(groups.rows)
    assert len(set(rows.ravel())) == rows.size
    assert ((rows < groups.num_rows) == is_here).all()
    sources = np.asarray(groups.gather(jnp.arange(tokens)))
    np.testing.assert_array_equal(sources[rows[is_here]], np.nonzero(is_here)[0])
    tiles = rows[is_here] // tile_rows
    np.testing.assert_array_equal(np.asarray(groups.tiles.matrix)[tiles], choices[is_here])
    fewest = np.ceil(np.bincount(choices[is_here]) / tile_rows).sum()
    assert set(tiles) == set(range(int(fewest))) == set(range(groups.tiles.ends[-1]))


@pytest.mark.parametrize("size", [24, 4096, 16384])
def test_an_invariant_sum_is_accurate_and_has_no_order(size):
    rng = np.random.default_rng(0)
    x = np.float32(rng.standard_normal((6, size)) ** 2 * [[1], [1e-20], [1e30], [1], [0], [0]])
    x[3, 0] = 1e7  # Real models have such outliers.
    x[5] = np.nextafter(np.float32(2), 0)  # Every digit is as large as it can be.
    run = jax.jit(partial(sum_rows, batch_invariant=True))
    np.testing.assert_allclose(run(x)[:, 0], x.astype(float).sum(axis=1), rtol=2e-7)
    np.testing.assert_array_equal(run(rng.permuted(x, axis=1)), run(x))
    x[:2, 3] = np.nan, np.inf
    assert not np.isfinite(run(x)[:2]).any()
