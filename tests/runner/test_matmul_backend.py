"""The start-up check of the matmul kernel, which is interpreted here."""

import jax
import pytest

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig
from jaxinfer.runner.matmul_backend import Form, choose_matmul_backend, forms_for, matmul_fault
from tests.support.gpus import needs_kernels

pytestmark = needs_kernels


def spec_of(model):
    return Checkpoint(EngineConfig(model=model)).spec


@pytest.mark.parametrize("quantized", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_kernel_passes_its_check(quantized):
    forms = forms_for(spec_of("qwen3-30b-a3b"), quantized, deterministic=quantized)
    assert matmul_fault(forms, "bfloat16", "interpret", jax.devices()[0]) is None


def test_a_faulty_kernel_fails_it(monkeypatch):
    forms = [Form("int4", 3)]
    cpu = jax.devices()[0]
    assert "int4 kernel failed" in matmul_fault(forms, "bfloat16", "mosaic", cpu)
    monkeypatch.setattr("pallas_kernels.matmuls.weight_tile.middle_code", lambda _: 7)
    assert "differs from XLA" in matmul_fault(forms, "float16", "interpret", cpu)


def test_a_gpu_gets_the_kernel_only_if_it_is_needed_and_agrees_with_xla(monkeypatch, caplog):
    gpu = type("Gpu", (), {"platform": "gpu", "compute_capability": "9.0"})
    llama = spec_of("llama-3.1-8b")
    assert choose_matmul_backend("auto", forms_for(llama, False, False), "bfloat16", gpu) == "xla"
    for fault, backend in ((None, "mosaic"), ("it is wrong", "xla")):
        monkeypatch.setattr("jaxinfer.runner.matmul_backend.matmul_fault", lambda *_, f=fault: f)
        for forms in (forms_for(llama, True, False), forms_for(llama, False, True)):
            assert choose_matmul_backend("auto", forms, "bfloat16", gpu) == backend
    assert "it is wrong" in caplog.text
