"""The CPU's loops against float64 NumPy, compiled with the options that the engine gives them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from pallas_kernels import REORDERED_SUMS
from pallas_kernels.matmuls import few_rows
from tests.pallas_kernels.test_matmul import normal, random_matrices

pytestmark = pytest.mark.optimized


def reordered(function):
    return jax.jit(function, compiler_options=REORDERED_SUMS)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype"),
    [
        (1, 576, 128, "bfloat16"),
        (5, 100, 66, "float16"),
        (8, 33, 7, "float32"),
        (1, 64, 7, "bfloat16"),
        (1, 33, 7, "float32"),
    ],
)
def test_dense_loop(rows, inputs, outputs, dtype):
    x = normal(rows, inputs, dtype)
    matrix = random_matrices(None, outputs, inputs, None, False, dtype)[0][0]
    x[1:2, 3] = np.nan
    found = reordered(few_rows.dense_loop)(x, matrix)
    np.testing.assert_allclose(found, x.astype(float) @ matrix.astype(float).T, atol=1e-4)


@pytest.mark.parametrize(
    ("coding", "rows", "inputs", "group", "zeros"),
    [("int4", 1, 256, 128, True), ("int8", 3, 128, 64, False), ("int8", 1, 2112, 32, True)],
)
def test_packed_loop(coding, rows, inputs, group, zeros):
    matrices, weights = random_matrices(coding, inputs, 64, group, zeros, "bfloat16")
    x = normal(rows, inputs, "bfloat16")
    found = reordered(few_rows.packed_loop)(x, matrices)
    np.testing.assert_allclose(found, x.astype(float) @ weights[0], rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize(("coding", "group"), [("int4", 32), ("int8", 16), ("mxfp4", 64)])
def test_the_packed_loop_leaves_small_groups_and_float_codes(coding, group, monkeypatch):
    monkeypatch.setattr(few_rows, "MIN_WEIGHTS", 0)
    matrices, _ = random_matrices(coding, 128, 64, group, False, "bfloat16")
    assert not few_rows.packed_loop_takes(normal(1, 128, "bfloat16"), matrices)


def test_reordered_sums_leave_the_decoders_functions_accurate():
    x = np.float32([*np.linspace(-80, 80, 4001), np.inf, -np.inf, np.nan])
    angles = x * np.float32(12_500)
    exact = x.astype(float)

    def functions(x, angles):
        sigmoid = jax.nn.sigmoid(x)
        erf = jax.lax.erf(x)
        return jnp.exp(x), sigmoid, jnp.tanh(x), erf, jax.nn.softplus(x), jnp.cos(angles)

    with np.errstate(invalid="ignore"):
        expected = (
            np.exp(exact),
            scipy.special.expit(exact),
            np.tanh(exact),
            scipy.special.erf(exact),
            np.logaddexp(exact, 0),
            np.cos(angles.astype(float)),
        )
    np.testing.assert_allclose(reordered(functions)(x, angles), expected, rtol=1e-5)
    np.testing.assert_array_equal(reordered(jnp.isfinite)(x), np.isfinite(x))
