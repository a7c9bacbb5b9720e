"""The start-up check of the gated delta rule's kernel, which is interpreted here."""

import jax
import pytest

from jaxinfer.runner import delta_backend
from jaxinfer.runner.delta_backend import delta_fault
from tests.support.gpus import needs_kernels

pytestmark = needs_kernels

SIZES = 1, 1, 8, 64


def fault(backend, deterministic=False, sizes=SIZES):
    return delta_fault(*sizes, backend, jax.devices()[0], deterministic)


def test_the_kernel_passes_its_check():
    assert fault("interpret", deterministic=True) is None


def test_a_kernel_that_cannot_run_fails_it_unless_the_sizes_go_to_xla():
    assert "kernel failed" in fault("mosaic")
    assert fault("mosaic", sizes=(1, 1, 8, 20)) is None


@pytest.mark.parametrize(
    ("error", "message"), [(1e-3, "differs from XLA"), (1e-6, "other bits in decode")]
)
def test_a_kernel_whose_decode_stores_wrong_states_fails_it(monkeypatch, error, message):
    from pallas_kernels.gated_delta import mosaic, stepwise

    def advance_rows(inputs, pool, rows, destinations, backend):
        output, pool = stepwise.advance_rows(inputs, pool, rows, destinations, True)
        is_prefill = len(output) == delta_backend.TOKENS
        return output, pool if is_prefill else pool * (1 + error)

    monkeypatch.setattr(mosaic, "advance_rows", advance_rows)
    assert message in fault("mosaic", deterministic=True)
