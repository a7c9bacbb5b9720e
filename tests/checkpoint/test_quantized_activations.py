"""Formats that also ask for quantized activations or a quantized KV cache, and run weight-only."""

import json

import jax
import numpy as np
import pytest

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.quantized.settings import parse_settings
from jaxinfer.config import EngineConfig
from jaxinfer.verify.plain_reference import PlainReference
from jaxinfer.verify.transformers_reference import TransformersReference
from tests.support.models import edit_json
from tests.support.quantized import DATA, edit_settings, edit_tensors, matrices
from tests.support.runs import read_json

ATTENTION = "model.layers.0.self_attn"
DOWN_PROJ = "model.layers.0.mlp.down_proj"
BOTH = ("activations", "kv_cache")


def open_checkpoint(folder, **settings):
    return Checkpoint(EngineConfig(model=folder, **settings))


def with_last_byte(byte):
    def change(old):
        old.view(np.uint8)[-1, -1] = byte
        return old

    return change


@pytest.mark.parametrize(
    "name",
    [
        "int8-channel",
        "int8-tensor",
        "int4-unpacked",
        "modelopt-channel",
        "modelopt-block",
        "fbgemm",
        "mxfp4-experts",
    ],
)
def test_weights_are_dequantized_as_the_formats_library_does(name):
    """The engine takes longer to compile, so only the exhaustive tests run it on all of these."""
    expected = np.load(DATA / name / "expected.npz")
    output = PlainReference(open_checkpoint(DATA / name))(expected["tokens"].tolist(), None)
    np.testing.assert_allclose(jax.nn.log_softmax(output.logits), expected["logprobs"], atol=1e-3)


def test_int8_experts_with_zero_points(check):
    check("int8-experts", quantization="compressed-tensors")


def test_mxfp4_experts(check):
    check("mxfp4-experts")


def test_an_mxfp4_scale_of_nan_is_refused(copy):
    folder = copy("mxfp4-experts")
    edit_tensors(folder, {f"{ATTENTION}.o_proj.weight_scale": with_last_byte(0xFF)})
    with pytest.raises(ValueError, match=r"o_proj\.weight_scale holds NaN"):
        matrices(folder)[f"{ATTENTION}.o_proj"].read()


def test_modelopt_experts_with_settings_only_in_their_own_file(check, copy, caplog):
    folder = copy("modelopt-experts")
    edit_json(folder / "config.json", quantization_config=...)
    llm = check("modelopt-experts", folder, quantization="modelopt")
    assert llm.stats().left_unquantized == BOTH
    assert "also asks for: activations, kv_cache" in caplog.text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("awq", ()),
        ("int8-experts", ()),
        ("modelopt-block", ()),
        ("int8-tensor", ("activations",)),
        ("fp8-channel", ("activations",)),
        ("fp8-transformers", ("activations",)),
        ("fbgemm", ("activations",)),
        ("modelopt-channel", ("activations",)),
        ("int8-channel", BOTH),
        ("modelopt-experts", BOTH),
    ],
)
def test_what_is_left_unquantized(name, expected):
    assert open_checkpoint(DATA / name).quantization.left_unquantized == expected


def test_the_manifest_says_what_is_left_unquantized(jaxinfer, tiny_folder, tmp_path):
    settings = {"quant_method": "fp8", "kv_cache_scheme": "static"}
    config = {
        "engine": {
            "model": str(tiny_folder),
            "load_format": "dummy",
            "hf_overrides": {"quantization_config": settings},
            "max_model_len": 32,
            "max_num_seqs": 1,
            "deterministic": False,
        },
        "sampling": {"max_tokens": 1},
        "task": {"name": "generate", "prompts": ["a b"]},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, _, errors = jaxinfer("run", "config.json", "output_dir=out")
    assert status == 0, errors
    assert read_json(tmp_path / "out", "manifest")["left_unquantized"] == list(BOTH)


def test_settings_as_an_older_modelopt_wrote_them():
    modelopt = {"quant_algo": "FP8", "ignore": ["router", "mlp.gate"], "kv_cache_scheme": "FP8"}
    settings = parse_settings("here", modelopt)
    assert settings.left_unquantized == BOTH
    assert settings.scheme("model.layers.0.mlp.gate_proj")
    assert not settings.scheme("model.layers.0.mlp.gate")
    assert not settings.scheme("model.layers.0.mlp.router")


@pytest.mark.parametrize("name", ["modelopt-channel", "modelopt-experts", "fbgemm"])
def test_the_settings_leave_out_the_modules_that_are_stored_unquantized(name):
    checkpoint = open_checkpoint(DATA / name)
    for tensor in checkpoint.tensors():
        if (
            tensor.name.endswith(".weight")
            and len(tensor.shape) == 2
            and "embed" not in tensor.name
        ):
            scheme = checkpoint.quantization.scheme(tensor.name.removesuffix(".weight"))
            assert bool(scheme) == (tensor.dtype == "float8_e4m3fn"), tensor.name


def test_packed_weights_may_ask_for_quantized_activations_and_attention(copy):
    folder = copy("packed-8bit-channel")
    groups = open_checkpoint(folder).hf_config["quantization_config"]["config_groups"]
    inputs = {"input_activations": {"num_bits": 8}}
    groups["group_0"] |= inputs
    groups["attention"] = {"targets": ["Phi3Attention"], "weights": None} | inputs
    edit_settings(folder, config_groups=groups)
    scales = [f"{DOWN_PROJ}.input_scale", f"{ATTENTION}.q_scale", f"{ATTENTION}.k_zero_point"]
    edit_tensors(folder, dict.fromkeys(scales, lambda _: np.ones(1, "f4")))
    assert matrices(folder).keys() == matrices(DATA / "packed-8bit-channel").keys()


def test_transformers_is_no_reference_where_it_drops_the_scales():
    with pytest.raises(ValueError, match=r"did not apply .*weight_scale"):
        TransformersReference(open_checkpoint(DATA / "modelopt-channel"))


def test_vllms_names_must_fit_the_checkpoint():
    for name, requested in [("fbgemm", "fbgemm_fp8"), ("fbgemm", "fp8"), ("modelopt-block", "fp8")]:
        open_checkpoint(DATA / name, quantization=requested)
    for name, requested in [
        ("fbgemm", "modelopt"),
        ("int8-tensor", "fp8"),
        ("mxfp4-experts", "fp8"),
        ("fp8-transformers", "fbgemm_fp8"),
    ]:
        with pytest.raises(ValueError, match=f"quantization is '{requested}', but"):
            open_checkpoint(DATA / name, quantization=requested)


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        ("fbgemm", "weight", with_last_byte(0x7F), "down_proj.weight holds NaN"),
        ("fp8-block", "weight", with_last_byte(0xFF), "down_proj.weight holds NaN"),
        ("fbgemm", "weight_scale", lambda old: old.T, r"weight_scale has the shape \[1, 64\]"),
        ("modelopt-block", "weight_scale", lambda old: old[:1], r"imply \[2, 3\]"),
        ("modelopt-channel", "pre_quant_scale", lambda _: np.ones(96), "such as .*pre_quant_scale"),
        ("int8-channel", "weight_scale", None, "lacks the tensor .*down_proj.weight_scale"),
        ("int8-channel", "weight_zero_point", lambda _: np.ones((64, 1), "i1"), "such as .*zero"),
        ("int8-tensor", "weight_zero_point", None, "lacks the tensor .*weight_zero_point"),
        ("int4-unpacked", "weight", with_last_byte(8), "weight holds values that do not fit in 4"),
        ("int4-unpacked", "weight", with_last_byte(256 - 9), "do not fit in 4 bits"),
    ],
)
def test_a_faulty_tensor_is_refused_by_name(copy, name, suffix, change, message):
    folder = copy(name)
    edit_tensors(folder, {f"{DOWN_PROJ}.{suffix}": change})
    with pytest.raises(ValueError, match=message):
        matrices(folder)[DOWN_PROJ].read()
