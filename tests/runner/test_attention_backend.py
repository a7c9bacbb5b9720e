"""What `auto` does on a GPU, with the interpreter standing in for one."""

import dataclasses
from types import SimpleNamespace

import jax
import pytest

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig
from jaxinfer.model.cache import PagedCacheSpec
from jaxinfer.model.sharding import HeadCounts
from jaxinfer.runner import attention_backend
from jaxinfer.runner.attention_backend import choose_backend, kernel_fault
from tests.support.gpus import needs_kernels

pytestmark = needs_kernels


@pytest.fixture(scope="module")
def spec():
    return Checkpoint(EngineConfig(model="zephyr-7b", load_format="dummy")).spec


def gpu(kind, capability):
    return SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)


def with_cache(**changes):
    """Stands in for a model that has one kind of attention layer."""
    cache = PagedCacheSpec(HeadCounts(2, 1), **{"head_size": 64, "dtype": "bfloat16"} | changes)
    layer = SimpleNamespace(mixer=None)
    return SimpleNamespace(dtype=cache.dtype, paged_caches=[cache], layers=[layer])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "changes"),
    [
        ("sparse", None),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("deterministic", None),
                ("sparse", {"has_sinks": True}),
                ("deterministic", {"has_sinks": True, "window": 128}),
                ("sparse", {"head_size": 512}),
                ("deterministic", {"head_size": 576, "value_size": 512}),
            ]
        ),
    ],
)
def test_check_passes_sound_kernels(spec, form, changes):
    spec = with_cache(**changes) if changes else spec
    assert kernel_fault(spec, 64, "interpret", jax.devices()[0], **{form: True}) is None


@pytest.mark.slow
def test_check_sees_a_merge_that_rounds_differently_from_the_fold(spec, monkeypatch):
    from pallas_kernels.paged_attention import merge

    def interpolate(running, running_weight, output, weight, layout):
        return running + (output - running) * weight

    monkeypatch.setattr(merge, "fold_output", interpolate)
    monkeypatch.setattr(attention_backend, "fault_against_xla", lambda *_: None)
    fault = kernel_fault(spec, 64, "interpret", jax.devices()[0], deterministic=True)
    assert "other bits in decode than in prefill" in fault


@pytest.mark.parametrize(
    ("part", "page_size"),
    [
        ("paged_attention.jobs.apply_causal_mask", 32),
        pytest.param("paged_attention.merge._merge_chunk", 192, marks=pytest.mark.exhaustive),
        pytest.param(
            "gpu.wgmma_attention.WgmmaBlock._clear_unwritten", 128, marks=pytest.mark.exhaustive
        ),
    ],
)
@pytest.mark.slow
def test_check_names_a_kernel_that_skips_a_part(spec, monkeypatch, part, page_size):
    monkeypatch.setattr(
        f"pallas_kernels.{part}", lambda first, *_: None if "merge" in part else first
    )
    fault = kernel_fault(spec, page_size, "interpret", jax.devices()[0])
    assert fault.startswith("the prefill_attention kernel differs from XLA by")


def test_a_latent_cache_runs_on_xla_where_its_kernel_cannot(monkeypatch, caplog):
    attention_backend._warn_once.cache_clear()
    monkeypatch.setattr(attention_backend, "kernel_fault", lambda *_: None)
    latent = with_cache(head_size=576, value_size=512)
    assert choose_backend("auto", latent, gpu("H100", "9.0"), 64) == "mosaic"
    assert choose_backend("auto", latent, gpu("L4", "8.9"), 64) == "xla"
    assert "L4 has too little shared memory for heads of 576" in caplog.text
    assert choose_backend("auto", with_cache(value_size=32), gpu("H100", "9.0"), 64) == "xla"
    assert "not (64, 32)" in caplog.text


@pytest.mark.slow
def test_check_sees_a_kernel_that_ignores_the_sinks(monkeypatch):
    monkeypatch.setattr("pallas_kernels.paged_attention.merge.share_of_keys", lambda *_: 1)
    fault = kernel_fault(with_cache(has_sinks=True), 64, "interpret", jax.devices()[0])
    assert fault.startswith("the prefill_attention kernel differs from XLA by")


def test_check_reports_a_kernel_that_does_not_run(spec):
    assert "kernel failed" in kernel_fault(spec, 64, "mosaic", jax.devices()[0])


def test_the_way_to_skip_the_check_is_logged_before_it_starts(spec, monkeypatch, caplog):
    logged = []
    monkeypatch.setattr(attention_backend, "kernel_fault", lambda *_: logged.extend(caplog.records))
    assert choose_backend("auto", spec, gpu("H100", "9.0"), 64) == "mosaic"
    (record,) = logged
    assert record.levelname == "WARNING"
    assert 'attention_backend="xla"' in record.message


def test_auto_falls_back_with_one_warning_and_pallas_never_does(spec, monkeypatch, caplog):
    attention_backend._warn_once.cache_clear()
    monkeypatch.setattr(attention_backend, "kernel_fault", lambda *_: None)
    hopper, volta = gpu("H100", "9.0"), gpu("V100", "7.0")
    for card in (hopper, gpu("A100", "8.0"), gpu("B200", "10.0")):
        assert choose_backend("auto", spec, card, 64) == "mosaic"
    assert [choose_backend("auto", spec, volta, 64) for _ in range(2)] == ["xla"] * 2
    assert caplog.text.count("this is V100") == 1
    layer = spec.layers[0]
    odd = dataclasses.replace(layer, mixer=dataclasses.replace(layer.mixer, head_size=80))
    assert choose_backend("auto", dataclasses.replace(spec, layers=(odd,)), hopper, 64) == "xla"
    with pytest.raises(ValueError, match="this is V100"):
        choose_backend("pallas", spec, volta, 64)
    monkeypatch.setattr(attention_backend, "kernel_fault", lambda *_: "it is wrong")
    assert choose_backend("auto", spec, hopper, 64) == "xla"
    assert "it is wrong" in caplog.text
