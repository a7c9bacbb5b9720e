"""The quantised product against float64 NumPy. The kernel is interpreted and compiled, not run."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels import BITS, PackedMatrices, pack_codes, packed_product
from pallas_kernels.packed_product import xla
from tests.support import h100


def random_matrices(coding, inputs, outputs, group, zeros, dtype, stack=1):
    """The packed form, and the weights that it stands for."""
    rng, bits = np.random.default_rng(0), BITS[coding]
    codes = rng.integers(1 << bits, size=(stack, inputs, outputs), dtype=np.uint8)
    by_group = (stack, inputs // group, outputs)
    scales = (rng.uniform(-2, 2, by_group) / (1 << bits)).astype(jnp.dtype(dtype))
    points = rng.integers((1 << bits) + 1, size=by_group).astype(scales.dtype) if zeros else None
    if coding == "float8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(float)
    else:
        values = codes - (np.repeat(points.astype(float), group, 1) if zeros else 2.0 ** (bits - 1))
    words = np.stack([pack_codes(matrix, bits) for matrix in codes])
    weights = values * np.repeat(scales.astype(float), group, axis=1)
    return PackedMatrices(words, scales, points, coding), weights


def check(coding, tokens, inputs, outputs, group, zeros, dtype, **options):
    matrices, weights = random_matrices(coding, inputs, outputs, group, zeros, dtype, stack=2)
    x = np.random.default_rng(1).standard_normal((tokens, inputs)).astype(jnp.dtype(dtype))
    found = np.asarray(jax.jit(partial(packed_product, **options))(x, matrices, 1))
    # The kernel rounds each weight once, to the activations' type. All sums are float32.
    rounded = weights[1].astype(x.dtype if options else "float32")
    expected = x.astype(float) @ rounded.astype(float)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize(
    ("coding", "tokens", "group", "zeros", "dtype"),
    [
        ("int4", 1, 128, False, "bfloat16"),
        ("int4", 5, 4, True, "float32"),
        ("int8", 3, 32, True, "float16"),
        ("float8", 2, 64, False, "float32"),
    ],
)
def test_xla_with_panels_that_do_not_divide_the_outputs(
    coding, tokens, group, zeros, dtype, monkeypatch
):
    monkeypatch.setattr(xla, "CPU_PANEL", 256 * 128)
    check(coding, tokens, 256, 320, group, zeros, dtype)


@h100.needs_kernels
@pytest.mark.parametrize(
    ("coding", "tokens", "inputs", "outputs", "group", "zeros", "dtype", "splits"),
    [
        pytest.param("int4", 1, 768, 128, 128, False, "bfloat16", 1, id="the ring wraps"),
        pytest.param("int4", 9, 640, 64, 32, True, "float16", 3, id="uneven splits in fp16"),
        pytest.param("int4", 130, 384, 64, 16, True, "bfloat16", None, id="two tiles of tokens"),
        pytest.param("int8", 3, 128, 192, 64, True, "bfloat16", 4, id="eight bits"),
    ],
)
def test_kernel(coding, tokens, inputs, outputs, group, zeros, dtype, splits, monkeypatch):
    from pallas_kernels.interpreter import race_detection

    monkeypatch.delattr(xla, "product")
    with race_detection():
        check(
            coding, tokens, inputs, outputs, group, zeros, dtype, backend="interpret", splits=splits
        )


@h100.needs_compiler
@pytest.mark.parametrize(
    ("coding", "tokens", "group", "zeros", "dtype"),
    [
        ("int4", 1, 128, False, "bfloat16"),
        pytest.param("int4", 256, 32, True, "float16", id="many tokens in fp16"),
        ("int8", 48, 16, True, "bfloat16"),
    ],
)
def test_kernel_compiles_for_an_h100(coding, tokens, group, zeros, dtype, tmp_path):
    matrices, _ = random_matrices(coding, 2048, 256, group, zeros, dtype)
    arguments = jax.ShapeDtypeStruct((tokens, 2048), dtype), matrices
    code = h100.assert_good_kernel(partial(packed_product, backend="mosaic"), arguments, tmp_path)
    assert re.search(r"HGMMA\.64x\d+x16\.F32\S* R\d+, R\d+, gdesc", code.instructions)  # registers
    assert 2 * code.shared_bytes <= h100.SHARED_BYTES_PER_BLOCK
