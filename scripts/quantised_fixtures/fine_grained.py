"""A checkpoint in transformers' fine-grained FP8 format."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from .models import linears, random_model
from .reference import Quantised


def fp8(scratch: Path) -> Quantised:
    model = random_model(scratch, "llama", torch.bfloat16)
    config = FineGrainedFP8Config(weight_block_size=(32, 32), modules_to_not_convert=["lm_head"])
    # Quantising through from_pretrained demands a GPU, but the operation that it applies does not.
    operation = FineGrainedFP8HfQuantizer(config).get_quantize_ops()
    matrices = {f"{name}.weight": linear.weight.data for name, linear in linears(model).items()}
    saved = scratch / "quantised"
    model.config.quantization_config = config
    model.save_pretrained(saved, state_dict=model.state_dict() | operation.convert(matrices))

    # Without a GPU, transformers dequantises as it loads.
    reloaded = AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32)
    weights = {name: linear.weight.data for name, linear in linears(reloaded).items()}
    assert not any(torch.equal(weight, weight.bfloat16().float()) for weight in weights.values())
    return Quantised(scratch, saved, weights, tolerance=0.04)
