"""Quantizes a dense checkpoint by rounding to nearest, into the compressed-tensors format."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.quantized.matrices import num_words
from jaxinfer.checkpoint.quantized.methods import LM_HEAD
from jaxinfer.checkpoint.sources import StoredTensor, require_floats
from jaxinfer.model.mlps.experts import has_experts
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import describe_weights

ROUNDING_BITS = {"int4": 4, "int8": 8}
DEFAULT_GROUP_SIZE = 128
# Routers are small and choose by narrow margins. A vision tower is not run.
_LEFT_OUT = r".*(\.gate$|vision_tower|multi_modal_projector)"
_LINEAR = re.compile(r".*layers\.\d+\..*(_proj|\.w[123])\.weight")


def rounding_settings(name: str, spec: ModelSpec, group_size: int | None = None) -> dict[str, Any]:
    """Returns the `quantization_config`, whose group size divides every module's inputs."""
    tensors = jax.tree.leaves(describe_weights(spec).layers)
    input_sizes = {
        math.prod(tensor.sizes[axis] for axis in tensor.input_axes)
        for tensor in tensors
        if tensor.input_axes
    }
    if group_size and (uneven := [size for size in input_sizes if size % group_size]):
        raise ValueError(
            f"the group size {group_size} does not divide a layer's {min(uneven)} inputs; choose "
            f"a divisor of {math.gcd(*input_sizes)}"
        )
    weights = {
        "num_bits": ROUNDING_BITS[name],
        "type": "int",
        # A zero point matters only with few levels, and transformers reads none for experts.
        "symmetric": name == "int8" or has_experts(spec),
        "strategy": "group",
        "group_size": group_size or math.gcd(DEFAULT_GROUP_SIZE, *input_sizes),
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [LM_HEAD, f"re:{_LEFT_OUT}"],
    }


def quantize_tensors(
    tensors: list[StoredTensor], settings: dict[str, Any], dtype: str
) -> Iterator[StoredTensor]:
    """Replaces each linear weight by its compressed-tensors parts, which are computed when read."""
    scheme = settings["config_groups"]["group_0"]["weights"]
    bits = scheme["num_bits"]
    group_size = scheme["group_size"]
    symmetric = scheme["symmetric"]

    # A weight's parts are read one after another, so one cached result serves them all.
    @functools.lru_cache(maxsize=1)
    def quantize(weight: StoredTensor) -> dict[str, np.ndarray]:
        return _quantize(weight, bits, group_size, symmetric, dtype)

    def read(weight: StoredTensor, suffix: str) -> np.ndarray:
        return quantize(weight)[suffix]

    for tensor in tensors:
        if tensor.name.endswith("experts.gate_up_proj"):
            raise ValueError(
                f"{tensor.name} holds all experts, and compressed-tensors needs a tensor for each; "
                "save the model again with transformers' save_pretrained"
            )
        if not _LINEAR.fullmatch(tensor.name) or re.match(_LEFT_OUT, tensor.name):
            yield tensor
            continue
        require_floats(tensor)
        num_outputs, num_inputs = tensor.shape
        num_groups = num_inputs // group_size
        parts = {
            "packed": ((num_outputs, num_words(num_inputs, bits)), "int32"),
            "scale": ((num_outputs, num_groups), dtype),
            "shape": ((2,), "int64"),
        }
        if not symmetric:
            parts["zero_point"] = ((num_words(num_outputs, bits), num_groups), "int32")
        for suffix, (shape, part_dtype) in parts.items():
            name = f"{tensor.name}_{suffix}"
            yield StoredTensor(name, shape, part_dtype, functools.partial(read, tensor, suffix))


def _quantize(
    weight: StoredTensor, bits: int, group_size: int, symmetric: bool, dtype: str
) -> dict[str, np.ndarray]:
    """Returns the arrays that compressed-tensors stores for one weight, by their names' suffix."""
    groups = np.asarray(weight.read(), np.float32).reshape(weight.shape[0], -1, group_size)
    low = np.minimum(groups.min(axis=2), 0)
    high = np.maximum(groups.max(axis=2), 0)
    if not np.isfinite(high - low).all():
        raise ValueError(f"{weight.name} holds NaN or infinite values")
    max_code = (1 << bits) - 1
    scales = np.maximum(high, -low) / (max_code // 2) if symmetric else (high - low) / max_code
    # The codes are chosen for the scale as it is stored, which is never 0.
    min_scale = max(float(jnp.finfo(dtype).smallest_subnormal), 1e-30)
    stored_scales = np.maximum(scales, min_scale).astype(jnp.dtype(dtype))
    scales = stored_scales.astype(np.float32)
    if symmetric:
        zero_points = np.full_like(low, max_code // 2 + 1)
    else:
        zero_points = np.rint(-low / scales).clip(0, max_code)
    codes = (np.rint(groups / scales[..., None]) + zero_points[..., None]).clip(0, max_code)
    return {
        "packed": _pack_rows(codes.reshape(weight.shape), bits),
        "scale": stored_scales,
        "shape": np.array(weight.shape, np.int64),
        "zero_point": _pack_rows(zero_points.T, bits).T,
    }


def _pack_rows(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs each row's codes into int32 words, with the first code in the lowest bits."""
    padding = -codes.shape[1] % (32 // bits)
    codes = np.pad(codes.astype(np.uint8), ((0, 0), (0, padding)))
    if bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return np.ascontiguousarray(codes).view("<i4")
