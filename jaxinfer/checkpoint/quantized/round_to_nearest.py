"""Quantizes a dense checkpoint by rounding to nearest, into the compressed-tensors format."""

import functools
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.parts import Parts, ways_to_store
from jaxinfer.checkpoint.quantized.matrices import num_words
from jaxinfer.checkpoint.quantized.methods import LM_HEAD
from jaxinfer.checkpoint.quantized.unstack import Unstacker
from jaxinfer.checkpoint.sources import StoredTensor, tensors_by_name
from jaxinfer.checkpoint.transformers_layout import stored_uses, unused_names
from jaxinfer.model.family import Family
from jaxinfer.model.mlps.experts import has_experts
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import describe_weights
from jaxinfer.utils.rounding import cdiv

ROUNDING_BITS = {"int4": 4, "int8": 8}
DEFAULT_GROUP_SIZE = 128
BLOCK_WEIGHTS = 1 << 18  # A thread rounds so many at a time, which fit in its cache.


def rounding_settings(
    name: str, spec: ModelSpec, family: Family, group_size: int | None = None
) -> dict[str, Any]:
    """Returns the `quantization_config`, whose group size divides every module's inputs."""
    tensors = jax.tree.leaves(describe_weights(spec))
    input_sizes = {
        math.prod(tensor.sizes[axis] for axis in tensor.input_axes)
        for tensor in tensors
        if tensor.quantizable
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
        "ignore": [LM_HEAD, f"re:{_left_out(spec, family)}"],
    }


def _left_out(spec: ModelSpec, family: Family) -> str:
    """Returns a regular expression for the modules that stay as they are, such as routers."""
    modules = {
        part.removesuffix(".weight").rpartition(".")[2]
        for name, tensor in tensors_by_name(spec).items()
        if tensor.input_axes and not tensor.quantizable
        for parts in ways_to_store(name, tensor, spec, family)
        for part in parts.names
    }
    patterns = [*(f"{module}$" for module in sorted(modules)), *unused_names(spec, family)]
    return rf"(.*\.)?({'|'.join(patterns)})"


def require_plain_matrices(tensors: list[StoredTensor], spec: ModelSpec, family: Family) -> None:
    """Refuses to write what transformers would not find again, and would leave at random."""
    for name, (tensor, parts) in stored_uses(tensors, spec, family).items():
        if tensor.quantizable and (parts.is_stacked or parts.inputs_first):
            form = "holds all experts" if parts.is_stacked else "is stored transposed"
            raise ValueError(
                f"{name} {form}, and compressed-tensors needs a linear module for each matrix; "
                "round this model as it loads, with quantization='int4' or 'int8'"
            )


def quantize_tensors(
    tensors: list[StoredTensor], settings: dict[str, Any], spec: ModelSpec, family: Family
) -> Iterator[StoredTensor]:
    """Replaces each linear weight by its compressed-tensors parts, which are computed when read."""
    scheme = settings["config_groups"]["group_0"]["weights"]
    bits = scheme["num_bits"]
    group_size = scheme["group_size"]
    symmetric = scheme["symmetric"]
    dtype = spec.dtype

    # A weight's parts are read one after another, so one cached result serves them all.
    @functools.lru_cache(maxsize=1)
    def quantize(weight: StoredTensor) -> dict[str, np.ndarray]:
        return _quantize(weight, bits, group_size, symmetric, dtype)

    def read(weight: StoredTensor, suffix: str) -> np.ndarray:
        return quantize(weight)[suffix]

    def quantized_parts(matrix: StoredTensor) -> Iterator[StoredTensor]:
        num_outputs, num_inputs = matrix.shape
        num_groups = num_inputs // group_size
        parts = {
            "packed": ((num_outputs, num_words(num_inputs, bits)), "int32"),
            "scale": ((num_outputs, num_groups), dtype),
            "shape": ((2,), "int64"),
        }
        if not symmetric:
            parts["zero_point"] = ((num_words(num_outputs, bits), num_groups), "int32")
        for suffix, (shape, part_dtype) in parts.items():
            name = f"{matrix.name}_{suffix}"
            yield StoredTensor(name, shape, part_dtype, functools.partial(read, matrix, suffix))

    uses = stored_uses(tensors, spec, family)
    to_round = {name: parts for name, (weight, parts) in uses.items() if weight.quantizable}
    unstacker = Unstacker()
    for tensor in tensors:
        if tensor.name not in to_round:
            yield tensor
            continue
        for matrix in _matrices_in(tensor, to_round[tensor.name], unstacker):
            yield from quantized_parts(matrix)


def _matrices_in(tensor: StoredTensor, parts: Parts, unstacker: Unstacker) -> list[StoredTensor]:
    """Returns the tensor's matrices as linear modules would store them."""
    matrices = [tensor]
    if parts.is_stacked:
        experts, _, module = tensor.name.rpartition(".")
        matrices = list(unstacker.split(tensor, f"{experts}.{{expert}}.{module}.weight"))
    return list(map(_transposed, matrices)) if parts.inputs_first else matrices


def _transposed(matrix: StoredTensor) -> StoredTensor:
    return StoredTensor(matrix.name, matrix.shape[::-1], matrix.dtype, lambda: matrix.read().T)


def _quantize(
    weight: StoredTensor, bits: int, group_size: int, symmetric: bool, dtype: str
) -> dict[str, np.ndarray]:
    """Returns the arrays that compressed-tensors stores for one weight, by their names' suffix."""
    matrix = weight.read()
    num_rows = cdiv(BLOCK_WEIGHTS, matrix.shape[1])
    blocks = [matrix[start : start + num_rows] for start in range(0, len(matrix), num_rows)]
    round_rows = functools.partial(_round_rows, weight.name, bits, group_size, symmetric, dtype)
    with ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="round") as threads:
        by_part = zip(*threads.map(round_rows, blocks), strict=True)
    packed, scales, zero_points = map(np.concatenate, by_part)
    return {
        "packed": packed,
        "scale": scales,
        "shape": np.array(weight.shape, np.int64),
        "zero_point": _pack_rows(zero_points.T, bits).T,
    }


def _round_rows(
    name: str, bits: int, group_size: int, symmetric: bool, dtype: str, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the rows' packed codes, their scales and their zero points."""
    groups = np.asarray(rows, np.float32).reshape(len(rows), -1, group_size)
    low = np.minimum(groups.min(axis=2), 0)
    high = np.maximum(groups.max(axis=2), 0)
    if not np.isfinite(high - low).all():
        raise ValueError(f"{name} holds NaN or infinite values")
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
    return _pack_rows(codes.reshape(rows.shape), bits), stored_scales, zero_points


def _pack_rows(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs each row's codes into int32 words, with the first code in the lowest bits."""
    padding = -codes.shape[1] % (32 // bits)
    codes = np.pad(codes.astype(np.uint8), ((0, 0), (0, padding)))
    if bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return np.ascontiguousarray(codes).view("<i4")
