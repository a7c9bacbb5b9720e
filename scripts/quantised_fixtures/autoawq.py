"""A checkpoint packed by AutoAWQ, skipping its search for scales, which changes no layout."""

from pathlib import Path
from types import SimpleNamespace

import torch
from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm

from .models import linears, random_model
from .reference import Quantised, modules_with

BITS, GROUP = 4, 32


def gemm(scratch: Path) -> Quantised:
    model = random_model(scratch, "qwen2", torch.float16)
    # A real AwqQuantizer fetches calibration data; rounding reads only these three fields.
    quantiser = SimpleNamespace(w_bit=BITS, group_size=GROUP, zero_point=True)
    for name, linear in linears(model).items():
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(
            quantiser, linear.weight.data
        )
        packed = WQLinear_GEMM.from_linear(
            linear, BITS, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        model.set_submodule(name, packed)
    config = AwqConfig(zero_point=True, q_group_size=GROUP, w_bit=BITS, version="GEMM")
    model.config.quantization_config = config.to_transformers_dict()
    saved = scratch / "quantised"
    model.save_pretrained(saved)

    weights = {
        name: dequantize_gemm(t["qweight"], t["qzeros"], t["scales"].float(), BITS, GROUP).T
        for name, t in modules_with(saved, "qweight").items()
    }
    return Quantised(scratch, saved, weights, tolerance=0.2)
