"""Checkpoints that each format's own library wrote; scripts/fixtures/make_quantized.py has how."""

import json

import jax
import numpy as np
import pytest

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.quantized.settings import parse_settings
from jaxinfer.config import EngineConfig
from tests.support import models
from tests.support.gpus import needs_kernels
from tests.support.models import edit_json, greedy
from tests.support.quantized import DATA, edit_settings, edit_tensors, matrices
from tests.support.tiers import ci_runs

NAMES = sorted(path.name for path in DATA.iterdir())
ACT_ORDER, Q_PROJ = "gptq-4bit-act-order", "model.layers.0.self_attn.q_proj"


def every_fixture(*quick):
    """The others repeat these ones' paths with other settings, and are left to the slow tests."""
    marks = dict.fromkeys(quick, ())
    # CI has quicker checks of these formats, in test_quantized_activations.py.
    for name in NAMES:
        if name.startswith(("int", "modelopt", "fbgemm", "mxfp4")):
            marks[name] = (pytest.mark.slow, pytest.mark.exhaustive)
    return [pytest.param(name, marks=marks.get(name, pytest.mark.slow)) for name in NAMES]


@pytest.mark.parametrize(
    "name",
    every_fixture("gptq-mixed", "gptq-4bit-v2-head", "awq", "packed-4bit-ignore", "fp8-block"),
)
def test_logprobs_are_the_dequantized_models(check, name):
    check(name)


@pytest.mark.parametrize("name", ci_runs(["packed-4bit-act-order", "gptq-experts"], NAMES))
def test_two_devices(check, name):
    check(name, tensor_parallel_size=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices"), [("packed-4bit-act-order", 5), ("gptq-auto-round", 8), ("fp8-block", 3)]
)
def test_devices_that_cut_groups_and_need_padding(check, name, devices):
    check(name, tensor_parallel_size=devices)


def test_act_order_gives_equal_logits_on_one_device_and_two(check):
    groups = matrices(DATA / ACT_ORDER)["model.layers.0.self_attn.o_proj"].group_ids()
    assert set(groups[:64]) == set(groups[64:]) == {0, 1, 2, 3}  # each device meets every group
    one, two = (check(ACT_ORDER, tensor_parallel_size=n) for n in (1, 2))
    results = [llm.generate([5, 6, 7], greedy())[0].outputs[0] for llm in (one, two)]
    assert results[0].token_ids == results[1].token_ids
    models.assert_same_but_for_ties(*results, 1e-4)


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("gptq-4bit-v2-head", 2),
        *(
            pytest.param(f"{name}-experts", devices, marks=pytest.mark.exhaustive)
            for name in ("gptq", "packed", "int8", "modelopt", "mxfp4")
            for devices in (1, 4)
        ),
    ],
)
def test_engine_on_the_kernel(check, name, devices, monkeypatch):
    monkeypatch.delattr("pallas_kernels.matmuls.xla._dequantize_panel")
    # The attention kernels do not take these models' small heads.
    monkeypatch.setattr("jaxinfer.engine.backends.choose_backend", lambda *_: "xla")
    settings = {"attention_backend": "pallas", "tensor_parallel_size": devices}
    check(name, tolerance=0.05, dtype="float16", enable_expert_parallel=True, **settings)


def test_an_old_checkpoint_with_its_own_settings_file_and_idle_biases(check, copy):
    folder = copy(ACT_ORDER)
    edit_json(folder / "config.json", quantization_config=...)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": true}')
    edit_tensors(folder, {f"{Q_PROJ}.bias": lambda _: np.zeros(128, np.float16)})
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    check(ACT_ORDER, folder, quantization="gptq_marlin")


@pytest.mark.parametrize(
    ("meta", "word"),
    [({"quantizer": ["gptqmodel:2.0.0"]}, 0x8765_4301 - 0x1111_1111), (None, 0x7654_32F0)],
    ids=["GPTQModel borrows", "AutoGPTQ wraps"],
)
def test_a_zero_point_of_0_in_gptq_version_1(copy, meta, word):
    folder = copy(ACT_ORDER)
    edit_settings(folder, sym=False, meta=meta)
    edit_tensors(folder, {f"{Q_PROJ}.qzeros": lambda old: np.full_like(old, word)})
    zero_points = matrices(folder)[Q_PROJ].read().zero_points
    assert zero_points[0, :8].tolist() == [1, 0, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    "name", ["gptq-mixed", pytest.param("fp8-tensor", marks=pytest.mark.exhaustive)]
)
def test_orbax_conversion_keeps_the_weights_quantized(check, jaxinfer, tmp_path, name):
    assert jaxinfer("convert", DATA / name, "out")[0] == 0
    converted, original = check(name, tmp_path / "out"), check(name)
    assert converted.stats().weight_bytes_per_device == original.stats().weight_bytes_per_device


def test_converted_checkpoint_of_format_2(check):
    check("awq", DATA.parent / "converted-v2")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq-mixed", "packed-experts", "fp8-block"])
def test_dummy_weights_have_the_real_ones_shapes(name):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("model",))
    real, dummy = (
        Checkpoint(EngineConfig(model=DATA / name, load_format=kind)).load(mesh)[1]
        for kind in ("auto", "dummy")
    )
    assert jax.tree.map(jax.typeof, dummy) == jax.tree.map(jax.typeof, real)


@pytest.mark.slow
def test_dummy_weights_are_the_same_on_any_mesh(make_llm):
    settings = {"load_format": "dummy", "dtype": "float32"}
    one, two = (make_llm(DATA / ACT_ORDER, tensor_parallel_size=n, **settings) for n in (1, 2))
    results = [llm.generate([5, 6, 7], greedy())[0].outputs[0] for llm in (one, two)]
    models.assert_same_but_for_ties(*results, 1e-4)


def ct(weights=None, group=None, **settings):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4} | (weights or {})} | (group or {})
    return {"quant_method": "compressed-tensors", "config_groups": {"a": group}} | settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' quantization is not supported"),
        (
            {"load_in_4bit": True, "llm_int8_threshold": 6},
            "'bitsandbytes' quantization is not supported",
        ),
        ("gptq", "should be a mapping"),
        ({"quant_algo": "NVFP4", "producer": {"name": "modelopt"}}, "ModelOpt's 'NVFP4' is not"),
        ({"quant_algo": "MIXED_PRECISION"}, "ModelOpt's 'MIXED_PRECISION' is not"),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": None}}, "quant_algo"),
        ({"quant_method": "modelopt_fp4"}, "'modelopt_fp4' quantization is not supported"),
        ({"weights": "int4"}, "here has no quant_method"),
        ({"quant_method": "gptq", "bits": 3}, "bits: 3 is not supported"),
        ({"bits": 4, "checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ({"bits": 4, "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "awq", "version": "GEMV"}, "'gemv' is not supported"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "'llm-awq' is not supported"),
        ({"quant_method": "fp8", "scale_fmt": "ue4m3"}, "'ue4m3' is not supported"),
        (ct(format="marlin-24"), "format 'marlin-24'"),
        (
            ct({"num_bits": 8, "type": "float"}, format="mxfp8-quantized"),
            "format 'mxfp8-quantized'",
        ),
        (ct({"type": "float", "group_size": 16}, format="mxfp4-pack-quantized"), "groups of 32"),
        (ct({"strategy": "tensor"}), "'pack-quantized' with int4 weights by tensor"),
        (ct({"type": "float", "strategy": "tensor_group"}, format="nvfp4-pack-quantized"), "nvfp4"),
        (ct(transform_config={"config_groups": {}}), "transform_config"),
        (ct(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ],
)
def test_other_layouts_are_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        parse_settings("here", settings)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"scales": None}, {}, "lacks the tensor .*q_proj.scales"),
        ({"g_idx": None}, {}, "lacks the tensor .*q_proj.g_idx"),
        ({"qweight": lambda old: old[:-1]}, {}, r"q_proj.qweight has the shape \[7, 128\]"),
        ({"qzeros": lambda old: old.astype("f4")}, {}, "q_proj.qzeros is stored as float32"),
        ({"g_idx": lambda old: old + 1}, {}, "q_proj.g_idx names the groups 1 to 2"),
        ({"scales": lambda old: old * np.inf}, {}, "q_proj.scales holds NaN or infinite"),
        ({"bias": lambda _: np.ones(128, "f2")}, {}, "does not describe, such as .*q_proj.bias"),
        ({}, {"bits": 8}, "q_proj.qweight has the shape"),
        ({}, {"group_size": 64}, "q_proj.qzeros has the shape"),
        ({}, {"checkpoint_format": "gptq_v2"}, "q_proj.qzeros is off by one; .* to 'gptq' "),
        (
            {"qzeros": lambda old: (old.view("u4") + 0x11111111).view("i4")},
            {"sym": False},
            "to 'gptq_v2'",
        ),
        ({"qzeros": lambda old: old - 3}, {}, "q_proj.qzeros holds asymmetric zero points"),
        ({}, {"format": "marlin"}, "'marlin' is not supported"),
        ({}, {"dynamic": {"-:.*q_proj": {}}}, "q_proj is stored quantized, but the"),
        ({}, {"dynamic": {"(": {}}}, r"pattern '\('"),
        ({}, {"quant_method": "awq", "format": "gemm"}, "q_proj.qweight has the shape"),
    ],
)
def test_an_inconsistent_file_is_refused_by_tensor(make_llm, copy, tensors, settings, message):
    folder = copy(ACT_ORDER)
    edit_tensors(folder, {f"{Q_PROJ}.{suffix}": change for suffix, change in tensors.items()})
    edit_settings(folder, **settings)
    with pytest.raises(ValueError, match=message):
        make_llm(folder)


def test_a_truncated_file_and_lost_settings_are_refused_by_tensor(make_llm, copy):
    folder = copy("awq")
    edit_json(folder / "config.json", quantization_config=...)
    with pytest.raises(ValueError, match=r"q_proj is stored quantized, but neither"):
        make_llm(folder)
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"incomplete \(it ends within model\.\S+\)"):
        make_llm(folder)


def test_modelopts_own_file_and_mlxs_settings_are_refused_by_name(make_llm, copied_folder):
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (copied_folder / "hf_quant_config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=r"hf_quant_config.json: .*ModelOpt's 'NVFP4'"):
        make_llm(copied_folder)
    settings = {"group_size": 64, "bits": 4}
    edit_json(copied_folder / "config.json", quantization=settings, quantization_config=settings)
    with pytest.raises(ValueError, match="'mlx' quantization is not supported"):
        make_llm(copied_folder)


def test_the_quantization_argument_must_fit_the_checkpoint(make_llm):
    with pytest.raises(ValueError, match=r"is 'gptq', but .* is awq"):
        make_llm(DATA / "awq", quantization="gptq")
    with pytest.raises(ValueError, match="already quantized"):
        make_llm(DATA / "awq", quantization="int4")
    with pytest.raises(ValueError, match="is not quantized; 'int4'"):
        make_llm(quantization="fp8")


def test_quantized_weights_cannot_be_swapped(check):
    with pytest.raises(ValueError, match="a quantized model only an adapter"):
        check("awq").update_weights({})
