"""From transformers' tensor names and layouts to ours."""

import dataclasses
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxinfer.checkpoint.quantized.matrices import Matrix, Module, is_quantized
from jaxinfer.checkpoint.quantized.packing import QuantizedSource, sort_mlp_units
from jaxinfer.checkpoint.quantized.settings import Quantization
from jaxinfer.checkpoint.sources import (
    FLOATS,
    Source,
    Stored,
    WeightSources,
    require_floats,
    tensors_by_name,
)
from jaxinfer.model.family import TensorNames
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor

logger = logging.getLogger(__name__)

_PREFIX = re.compile(r"^(_orig_mod\.|language_model\.|model\.)*")
_IGNORED = re.compile(r"rotary_emb\.inv_freq$|^vision_tower\.|^multi_modal_projector\.")
_LAYER_ARRAY = re.compile(r"(layers\.\d+\.)(.*?)(?:\.(weight|bias))?")

# It takes a module's name and its numbers of inputs and outputs.
MakeMatrix = Callable[[str, int, int], Matrix]


def in_transformers_layout(
    tensors: Iterable[Stored],
    spec: ModelSpec,
    tensor_names: TensorNames,
    quantization: Quantization | None = None,
) -> WeightSources:
    """Checks every name and shape against the spec before any weight is loaded."""
    stored: dict[str, Stored] = {}
    for tensor in tensors:
        name = _PREFIX.sub("", tensor.name)
        if not _IGNORED.search(name) and stored.setdefault(name, tensor) is not tensor:
            raise ValueError(f"the checkpoint has {tensor.name} twice")
    spec, tensor_names = _settle_tied_head(stored, spec, tensor_names)

    sources = {}
    quantized = {}
    used: set[str] = set()

    def matrix(module: str, inputs: int, outputs: int) -> Matrix:
        assert quantization
        return Module(module, inputs, outputs, stored, used).matrix(quantization)

    for name, wanted in tensors_by_name(spec).items():
        options = _ways_to_store(name, wanted, tensor_names)
        names = next((names for names in options if _is_stored(names[0], stored)), options[0])
        if packed := [part for part in names if _is_stored_quantized(part, stored)]:
            if not quantization or name == "embedding":
                why = "but neither config.json nor a quantize_config.json says how"
                why = "which is not supported" if quantization else why
                raise ValueError(f"{packed[0].removesuffix('.weight')} is stored quantized, {why}")
            quantized[name] = _quantized_source(names, wanted, spec.dtype, matrix)
            continue
        if missing := [part for part in names if part not in stored]:
            raise ValueError(f"the checkpoint lacks the tensor {missing[0]}")
        sources[name] = _source([stored[part] for part in names], wanted)
        used |= {stored[part].name for part in names}
    unused = [
        t.name for key, t in stored.items() if t.name not in used and not _is_idle(key, stored)
    ]
    if unused:
        raise ValueError(
            f"the checkpoint has {len(unused)} tensors that its config.json does not describe, "
            f"such as {min(unused)}"
        )
    if quantization and not quantized:
        logger.warning("the model has quantization settings, but none of its weights is quantized")
    return WeightSources(spec, *sort_mlp_units(sources, quantized))


def quantized_sources(
    spec: ModelSpec, tensor_names: TensorNames, matrix: MakeMatrix
) -> dict[str, QuantizedSource]:
    """The quantized weights of a model that has no files."""
    sources = {}
    for name, wanted in tensors_by_name(spec).items():
        if not wanted.input_axes or name == "embedding":
            continue
        has_experts = wanted.axes[0] == "experts"
        options = _ways_to_store(name, wanted, tensor_names)
        names = next(names for names in options if ("experts" in names[0]) == has_experts)
        names = [part if name == "head" else f"model.{part}" for part in names]
        source = _quantized_source(names, wanted, spec.dtype, matrix)
        if "router" not in name and any(module.scheme for module in source.experts[0]):
            sources[name] = source
    return sort_mlp_units({}, sources)[1]


def _settle_tied_head(
    stored: dict[str, Stored], spec: ModelSpec, tensor_names: TensorNames
) -> tuple[ModelSpec, TensorNames]:
    """Fine-tunes sometimes train a separate head and leave the flag set, so the tensors decide.

    A head that only repeats the embedding is removed from `stored`.
    """
    head = str(tensor_names["head"][0])
    embedding = str(tensor_names["embedding"][0])
    if not spec.tied_head:
        return spec, tensor_names
    has_both = head in stored and embedding in stored
    if _is_stored_quantized(head, stored) or (
        has_both and not _equal(stored[head], stored[embedding])
    ):
        return dataclasses.replace(spec, tied_head=False), tensor_names
    if has_both:
        del stored[head]
    # A checkpoint may keep the shared tensor under either name.
    return spec, {**tensor_names, "embedding": [embedding, head]}


def _ways_to_store(name: str, tensor: Tensor, tensor_names: TensorNames) -> list[list[str]]:
    """The lists of stored tensors that could make up one of our arrays."""
    match = _LAYER_ARRAY.fullmatch(name)
    prefix, array, param = match.groups() if match else ("", name, None)
    if array not in tensor_names:
        raise ValueError(f"the family's tensor names lack {array!r}")
    options = []
    for option in tensor_names[array]:
        patterns = (option,) if isinstance(option, str) else option
        is_by_expert = "{expert}" in patterns[0] and tensor.axes[0] == "experts"
        experts = range(tensor.shape[0] if is_by_expert else 1)
        options.append(
            [
                prefix + pattern.format(expert=expert, param=param)
                for expert in experts
                for pattern in patterns
            ]
        )
    return options


def _is_stored(name: str, stored: Mapping[str, Stored]) -> bool:
    return name in stored or _is_stored_quantized(name, stored)


def _is_stored_quantized(name: str, stored: Mapping[str, Stored]) -> bool:
    return name.endswith(".weight") and is_quantized(name.removesuffix(".weight"), stored)


def _is_idle(name: str, stored: Mapping[str, Stored]) -> bool:
    """Older libraries wrote zeros for the biases and the zero points that a module lacks."""
    module, _, suffix = name.rpartition(".")
    optional = suffix in ("bias", "weight_zero_point") and is_quantized(module, stored)
    readable = stored[name].dtype in (*FLOATS, "int8", "int32")
    return optional and readable and not stored[name].read().any()


def _quantized_source(
    names: list[str], tensor: Tensor, dtype: str, matrix: MakeMatrix
) -> QuantizedSource:
    sizes = tensor.sizes
    num_experts = sizes.pop("experts") if tensor.axes[0] == "experts" else 1

    def part_with(axes: tuple[str, ...]) -> Tensor:
        return Tensor(axes, tuple(sizes[axis] for axis in axes), heads=tensor.heads)

    inputs = part_with(tensor.input_axes)
    outputs = part_with(tuple(axis for axis in sizes if axis not in tensor.input_axes))
    rows = _rows_of_parts(math.prod(outputs.shape), len(names) // num_experts, tensor)
    modules = (name.removesuffix(".weight") for name in names)
    matrices = [
        [matrix(next(modules), math.prod(inputs.shape), count) for count in rows]
        for _ in range(num_experts)
    ]
    return QuantizedSource(dtype, inputs, outputs, matrices)


def _rows_of_parts(rows: int, num_parts: int, tensor: Tensor) -> list[int]:
    """Joined tensors are equally large, except for queries, keys and values."""
    shares = [1] * num_parts
    if tensor.heads and "qkv_heads" in tensor.axes and num_parts == 3:
        shares = [tensor.heads.num_heads, tensor.heads.num_kv_heads, tensor.heads.num_kv_heads]
    return [rows * share // sum(shares) for share in shares]


def _source(parts: list[Stored], tensor: Tensor) -> Source:
    sizes = tensor.sizes
    inputs = tensor.input_axes
    axes = (*(axis for axis in tensor.axes if axis not in inputs), *inputs)
    shape = tuple(sizes[axis] for axis in axes)
    # Torch flattens the input axes into one, and the output axes too. Stacked experts keep theirs.
    stacked = shape[:1] if tensor.axes[0] == "experts" and len(parts[0].shape) == 3 else ()
    columns = (math.prod(sizes[axis] for axis in inputs),) if inputs else ()
    rows = math.prod(shape) // math.prod(stacked + columns)
    for part, count in zip(parts, _rows_of_parts(rows, len(parts), tensor), strict=True):
        require_floats(part)
        expected = (*stacked, count, *columns)
        if part.shape != expected:
            raise ValueError(
                f"{part.name} has the shape {list(part.shape)}, but config.json implies "
                f"{list(expected)}"
            )
    return Source(axes, partial(_join, parts, shape))


def _equal(first: Stored, second: Stored) -> bool:
    return first.shape == second.shape and bool((first.read() == second.read()).all())


def _join(parts: list[Stored], shape: tuple[int, ...]) -> Any:
    arrays = [part.read() for part in parts]
    if len({array.dtype for array in arrays}) > 1:
        arrays = [array.astype(np.float32) for array in arrays]
    numpy = arrays[0].__array_namespace__()
    return (numpy.concatenate(arrays) if len(arrays) > 1 else arrays[0]).reshape(shape)
