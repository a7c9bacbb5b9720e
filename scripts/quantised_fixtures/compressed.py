"""Checkpoints written by compressed-tensors.

The library stores and packs, but leaves calibration to llm-compressor, whose requirements conflict
with the other libraries'. Scales therefore come from plain minima and maxima.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    apply_quantization_config,
)
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import PreTrainedModel
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP

from .models import EXPERTS, linears, random_model, random_tokens
from .reference import Quantised, modules_with, read_config

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}


def packed_ignore(scratch: Path) -> Quantised:
    model = random_model(scratch, "llama", torch.bfloat16)
    ignore = ("lm_head", "model.layers.0.self_attn.k_proj", r"re:.*layers\.1\.mlp\.down_proj$")
    return _compress(scratch, model, INT4, ignore=ignore)


def packed_act_order(scratch: Path) -> Quantised:
    model = random_model(scratch, "llama", torch.float16, attention_bias=True, mlp_bias=True)
    return _compress(scratch, model, INT4 | {"symmetric": False, "actorder": "group"})


def packed_channel(scratch: Path) -> Quantised:
    model = random_model(scratch, "phi3", torch.bfloat16)
    return _compress(scratch, model, {"num_bits": 8, "type": "int", "strategy": "channel"})


def packed_experts(scratch: Path) -> Quantised:
    model = random_model(scratch, "qwen3_moe", torch.bfloat16, **EXPERTS)
    # transformers stacks the experts; like llm-compressor, give each its own linear layers.
    for layer in model.model.layers:
        stacked, experts = layer.mlp.experts, torch.nn.ModuleList()
        for gate_up, down in zip(stacked.gate_up_proj.data, stacked.down_proj.data, strict=True):
            expert = Qwen3MoeMLP(model.config, model.config.moe_intermediate_size)
            expert.gate_proj.weight.data, expert.up_proj.weight.data = gate_up.chunk(2)
            expert.down_proj.weight.data = down
            experts.append(expert)
        layer.mlp.experts = experts
    return _compress(scratch, model, INT4, ignore=("model.layers.0.mlp.gate", "lm_head"))


def fp8_tensor(scratch: Path) -> Quantised:
    model = random_model(scratch, "llama", torch.bfloat16)
    return _compress(scratch, model, FP8 | {"strategy": "tensor"}, FP8 | {"strategy": "tensor"})


def fp8_channel(scratch: Path) -> Quantised:
    model = random_model(scratch, "llama", torch.bfloat16)
    inputs = FP8 | {"strategy": "token", "dynamic": True}
    return _compress(scratch, model, FP8 | {"strategy": "channel"}, inputs)


def fp8_block(scratch: Path) -> Quantised:
    model = random_model(scratch, "llama", torch.bfloat16)
    inputs = FP8 | {"strategy": "group", "group_size": 32, "dynamic": True}
    weights = FP8 | {"strategy": "block", "block_structure": [32, 32]}
    return _compress(scratch, model, weights, inputs)


def _compress(
    original: Path,
    model: PreTrainedModel,
    weights: dict[str, Any],
    inputs: dict[str, Any] | None = None,
    ignore: tuple[str, ...] = ("lm_head",),
) -> Quantised:
    peaks = _input_peaks(model) if inputs and not inputs.get("dynamic") else {}
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore))
    )
    for name, linear in linears(model).items():
        if applied := getattr(linear, "quantization_scheme", None):
            _calibrate_weight(linear, applied.weights)
            if peaks:
                scale, _ = calculate_qparams(-peaks[name], peaks[name], applied.input_activations)
                linear.input_scale.data.copy_(scale)

    saved = original / "quantised"
    compressor = ModelCompressor.from_pretrained_model(model)
    # The library rebuilds this list from the model, which would turn patterns into exact names.
    compressor.quantization_config.ignore = list(ignore)
    compressor.compress_model(model)
    model.save_pretrained(saved, save_original_format=False)
    compressor.update_config(saved)
    tolerance = 0.2 if weights["num_bits"] == 4 else 0.04
    return Quantised(original, saved, _decompress(saved), tolerance)


def _input_peaks(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    peaks = {}

    def record(name: str, _: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        peaks[name] = inputs[0].abs().max().reshape(1)

    hooks = [
        linear.register_forward_pre_hook(partial(record, name))
        for name, linear in linears(model).items()
    ]
    with torch.no_grad():
        model(random_tokens(4, 64, seed=2))
    for hook in hooks:
        hook.remove()
    return peaks


def _calibrate_weight(linear: torch.nn.Linear, settings: QuantizationArgs) -> None:
    weight = linear.weight.data
    if settings.actorder == "group":
        g_idx = torch.randperm(linear.in_features) // settings.group_size
        linear.weight_g_idx.data.copy_(g_idx)
        weight = weight[:, g_idx.argsort()]
    # Every strategy is a grid of tiles with one scale each.
    rows, columns = torch.atleast_2d(linear.weight_scale).shape
    tiles = weight.reshape(rows, linear.out_features // rows, columns, -1)
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), settings)
    linear.weight_scale.data.copy_(scale.reshape(linear.weight_scale.shape))
    if not settings.symmetric:
        linear.weight_zero_point.data.copy_(zero)


def _decompress(folder: Path) -> dict[str, torch.Tensor]:
    config = QuantizationConfig.model_validate(read_config(folder)["quantization_config"])
    (scheme,) = config.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(config.format)
    weights = {}
    for name, tensors in modules_with(folder, "weight_scale").items():
        tensors["weight_scale"] = tensors["weight_scale"].float()
        weights[name] = compressor.decompress(tensors, scheme)["weight"]
    return weights
