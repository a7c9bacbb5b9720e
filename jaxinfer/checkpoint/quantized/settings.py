"""Finds a checkpoint's quantization settings, and picks the method that reads them."""

from typing import Any

from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.checkpoint.quantized.compressed_tensors import CompressedTensors
from jaxinfer.checkpoint.quantized.fp8 import Fp8, ModelOpt
from jaxinfer.checkpoint.quantized.gptq_awq import Awq, Gptq
from jaxinfer.checkpoint.quantized.methods import Quantization
from jaxinfer.checkpoint.quantized.mxfp4 import Mxfp4
from jaxinfer.utils.errors import brief

METHODS: dict[str, type[Quantization]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}


def find_settings(files: ModelFiles, config: dict[str, Any]) -> tuple[str, Any] | None:
    """Returns where the checkpoint keeps its quantization settings, and their content."""
    for key in ("quantization_config", "compression_config"):
        if values := config.get(key):
            # MLX writes its settings twice, and they would pass for old GPTQ ones.
            if isinstance(values, dict) and values == config.get("quantization"):
                values = {"quant_method": "mlx"} | values
            return f"config.json's {key}", values
    for name in ("quantize_config.json", "quant_config.json"):
        if values := files.read_json(name):
            return name, values
    if values := files.read_json("hf_quant_config.json"):
        return "hf_quant_config.json", values | {"quant_method": "modelopt"}
    return None


def parse_settings(where: str, values: Any) -> Quantization:
    """Validates the settings. `where` names their place in error messages."""
    if not isinstance(values, dict):
        raise ValueError(f"{where} should be a mapping, not {brief(values)}")
    method = str(values.get("quant_method") or _infer_method(where, values)).lower()
    if method == "modelopt" and isinstance(values.get("quantization"), dict):
        values = values["quantization"]  # hf_quant_config.json nests its settings.
    values = {key: value for key, value in values.items() if value is not None}
    if method not in METHODS:
        raise ValueError(
            f"{where}: {brief(method)} quantization is not supported; these are: "
            f"{', '.join(METHODS)}"
        )
    try:
        return METHODS[method](**values | {"quant_method": method})
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _infer_method(where: str, values: dict[str, Any]) -> str:
    """Infers the method from a telling key, since older libraries wrote no `quant_method`."""
    method_by_key = {
        "quant_algo": "modelopt",
        "zero_point": "awq",
        "w_bit": "awq",
        "llm_int8_threshold": "bitsandbytes",
        "bits": "gptq",
    }
    for key, method in method_by_key.items():
        if key in values:
            return method
    raise ValueError(f"{where} has no quant_method; these are supported: {', '.join(METHODS)}")
