"""Round-to-nearest quantization, which turns a checkpoint's tensors into compressed-tensors'."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.quantized.settings import HEAD
from jaxinfer.checkpoint.sources import Stored, require_floats
from jaxinfer.model.mlps.experts import has_experts
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import describe_weights

ROUNDINGS = {"int4": 4, "int8": 8}
USUAL_GROUP_SIZE = 128
# Routers are small and choose by narrow margins. A vision tower is not run.
_LEFT_OUT = r".*(\.gate$|vision_tower|multi_modal_projector)"
_LINEAR = re.compile(r".*layers\.\d+\..*(_proj|\.w[123])\.weight")


def rounding_settings(name: str, spec: ModelSpec, group_size: int | None = None) -> dict[str, Any]:
    """The `quantization_config`. Its groups must divide every module's inputs."""
    tensors = jax.tree.leaves(describe_weights(spec).layers)
    inputs = {
        math.prod(tensor.sizes[axis] for axis in tensor.input_axes)
        for tensor in tensors
        if tensor.input_axes
    }
    if group_size and (uneven := [size for size in inputs if size % group_size]):
        raise ValueError(
            f"the group size {group_size} does not divide a layer's {min(uneven)} inputs; choose "
            f"a divisor of {math.gcd(*inputs)}"
        )
    weights = {
        "num_bits": ROUNDINGS[name],
        "type": "int",
        # A zero point matters only with few levels, and transformers reads none for experts.
        "symmetric": name == "int8" or has_experts(spec),
        "strategy": "group",
        "group_size": group_size or math.gcd(USUAL_GROUP_SIZE, *inputs),
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [HEAD, f"re:{_LEFT_OUT}"],
    }


def rounded(tensors: list[Stored], settings: dict[str, Any], dtype: str) -> Iterator[Stored]:
    """Each module is rounded when it is read."""
    scheme = settings["config_groups"]["group_0"]["weights"]
    bits, size, symmetric = scheme["num_bits"], scheme["group_size"], scheme["symmetric"]

    @functools.lru_cache(maxsize=1)
    def quantize(weight: Stored) -> dict[str, np.ndarray]:
        return _quantize(weight, bits, size, symmetric, dtype)

    def read(weight: Stored, suffix: str) -> np.ndarray:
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
        outputs, inputs = tensor.shape
        parts = {
            "packed": ((outputs, -(-inputs * bits // 32)), "int32"),
            "scale": ((outputs, inputs // size), dtype),
            "shape": ((2,), "int64"),
        }
        if not symmetric:
            parts["zero_point"] = ((-(-outputs * bits // 32), inputs // size), "int32")
        for suffix, (shape, kind) in parts.items():
            name = f"{tensor.name}_{suffix}"
            yield Stored(name, shape, kind, functools.partial(read, tensor, suffix))


def _quantize(
    weight: Stored, bits: int, group_size: int, symmetric: bool, dtype: str
) -> dict[str, np.ndarray]:
    groups = np.asarray(weight.read(), np.float32).reshape(weight.shape[0], -1, group_size)
    low, high = np.minimum(groups.min(axis=2), 0), np.maximum(groups.max(axis=2), 0)
    if not np.isfinite(high - low).all():
        raise ValueError(f"{weight.name} holds NaN or infinite values")
    top = (1 << bits) - 1
    exact = np.maximum(high, -low) / (top // 2) if symmetric else (high - low) / top
    # The codes are chosen for the scale as it is stored, which is never 0.
    scales = np.maximum(exact, max(float(jnp.finfo(dtype).smallest_subnormal), 1e-30))
    stored = scales.astype(jnp.dtype(dtype))
    scales = stored.astype(np.float32)
    zeros = np.full_like(low, top // 2 + 1) if symmetric else np.rint(-low / scales).clip(0, top)
    codes = (np.rint(groups / scales[..., None]) + zeros[..., None]).clip(0, top)
    return {
        "packed": _pack_rows(codes.reshape(weight.shape), bits),
        "scale": stored,
        "shape": np.array(weight.shape, np.int64),
        "zero_point": _pack_rows(zeros.T, bits).T,
    }


def _pack_rows(codes: np.ndarray, bits: int) -> np.ndarray:
    codes = np.pad(codes.astype(np.uint8), ((0, 0), (0, -codes.shape[1] % (32 // bits))))
    if bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return np.ascontiguousarray(codes).view("<i4")
