"""The quantized matmul against float64 NumPy. The kernel is interpreted, not run."""

from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels import BITS, PackedMatrices, pack_codes, quantized_matmul
from pallas_kernels.quantized_matmul import xla
from tests.support import gpus


def random_matrices(coding, inputs, outputs, group, zeros, dtype, stack=1):
    """The packed form, and the weights that it stands for."""
    rng = np.random.default_rng(0)
    bits = BITS[coding]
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
    found = np.asarray(jax.jit(partial(quantized_matmul, **options))(x, matrices, 1))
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


@pytest.mark.parametrize("form", gpus.FORMS)
@pytest.mark.parametrize(
    ("coding", "tokens", "inputs", "outputs", "group", "zeros", "dtype", "splits"),
    [
        pytest.param("int4", 1, 768, 128, 128, False, "bfloat16", 1, id="the ring wraps"),
        pytest.param("int4", 9, 640, 64, 32, True, "float16", 3, id="uneven splits in fp16"),
        pytest.param("int4", 130, 384, 64, 16, True, "bfloat16", None, id="two tiles of tokens"),
        pytest.param("int8", 3, 128, 192, 64, True, "bfloat16", 4, id="eight bits"),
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
        check("int4", 3, 640, 64, 64, True, "float16", backend=backend, splits=1)
