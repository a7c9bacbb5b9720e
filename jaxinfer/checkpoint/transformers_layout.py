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
from jaxinfer.checkpoint.quantized.packing import QuantizedSource, sort_hidden_units
from jaxinfer.checkpoint.quantized.settings import Quantization
from jaxinfer.checkpoint.sources import (
    FLOATS,
    Source,
    Stored,
    WeightSources,
    require_floats,
    tensors_by_name,
)
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor

logger = logging.getLogger(__name__)

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_PREFIX = re.compile(r"^(_orig_mod\.|language_model\.|model\.)*")
_IGNORED = re.compile(r"rotary_emb\.inv_freq$|^vision_tower\.|^multi_modal_projector\.")

# For each of a layer's arrays, the ways that checkpoints store it: names to join in this order.
# "{e}" repeats the names for each expert, and "{p}" is "weight" or "bias".
_LAYER_SOURCES = {
    "attention_norm": [["input_layernorm.weight"]],
    "attention.qkv": [[f"self_attn.{x}_proj.{{p}}" for x in "qkv"], ["self_attn.qkv_proj.{p}"]],
    "attention.output": [["self_attn.o_proj.{p}"]],
    "attention.query_norm": [["self_attn.q_norm.weight"]],
    "attention.key_norm": [["self_attn.k_norm.weight"]],
    "attention_output_norm": [["post_attention_layernorm.weight"]],
    "feed_forward_norm": [
        ["pre_feedforward_layernorm.weight"],
        ["post_attention_layernorm.weight"],
    ],
    "feed_forward_output_norm": [["post_feedforward_layernorm.weight"]],
    "feed_forward.router": [["mlp.gate.weight"], ["block_sparse_moe.gate.weight"]],
    "feed_forward.gate_up": [
        ["mlp.gate_proj.{p}", "mlp.up_proj.{p}"],
        ["mlp.gate_up_proj.{p}"],
        ["mlp.experts.{e}.gate_proj.weight", "mlp.experts.{e}.up_proj.weight"],
        ["block_sparse_moe.experts.{e}.w1.weight", "block_sparse_moe.experts.{e}.w3.weight"],
        ["mlp.experts.gate_up_proj"],
    ],
    "feed_forward.down": [
        ["mlp.down_proj.{p}"],
        ["mlp.experts.{e}.down_proj.weight"],
        ["block_sparse_moe.experts.{e}.w2.weight"],
        ["mlp.experts.down_proj"],
    ],
}
_TOP_SOURCES = {
    "embedding": [[_EMBEDDING], [_HEAD]],
    "head": [[_HEAD]],
    "final_norm": [["norm.weight"]],
}
# Torch puts a product's input axes last.
_INPUT_AXES = {
    "attention.qkv": ("width",),
    "attention.output": ("heads", "head_size"),
    "feed_forward.router": ("width",),
    "feed_forward.gate_up": ("width",),
    "feed_forward.down": ("hidden",),
}
_LAYER_ARRAY = re.compile(r"layers\.(\d+)\.(.*?)(?:\.(weight|bias))?")


def in_transformers_layout(
    tensors: Iterable[Stored], spec: ModelSpec, quantization: Quantization | None = None
) -> WeightSources:
    """Checks every name and shape against the spec before any weight is loaded."""
    stored: dict[str, Stored] = {}
    for tensor in tensors:
        name = _PREFIX.sub("", tensor.name)
        if not _IGNORED.search(name) and stored.setdefault(name, tensor) is not tensor:
            raise ValueError(f"the checkpoint has {tensor.name} twice")
    if is_quantized("lm_head", stored):
        spec = dataclasses.replace(spec, tied_head=False)
    if spec.tied_head and {_HEAD, _EMBEDDING} <= stored.keys():
        # Fine-tunes sometimes train a separate head and leave the flag set.
        if _equal(stored[_HEAD], stored[_EMBEDDING]):
            del stored[_HEAD]
        else:
            spec = dataclasses.replace(spec, tied_head=False)

    sources, quantized, used = {}, {}, set[str]()

    def matrix(module: str, inputs: int, outputs: int) -> Matrix:
        assert quantization
        return Module(module, inputs, outputs, stored, used).matrix(quantization)

    for name, wanted in tensors_by_name(spec).items():
        options, inputs = _ways_to_store(name, wanted, spec)
        names = next((names for names in options if _is_stored(names[0], stored)), options[0])
        if packed := [part for part in names if _is_stored_quantized(part, stored)]:
            if not quantization or name == "embedding":
                why = "but neither config.json nor a quantize_config.json says how"
                why = "which is not supported" if quantization else why
                raise ValueError(f"{packed[0].removesuffix('.weight')} is stored quantized, {why}")
            quantized[name] = _quantized_source(names, wanted, inputs, spec, matrix)
            continue
        if missing := [part for part in names if part not in stored]:
            raise ValueError(f"the checkpoint lacks the tensor {missing[0]}")
        sources[name] = _source([stored[part] for part in names], wanted, inputs, spec)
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
    return WeightSources(spec, *sort_hidden_units(sources, quantized))


def quantized_sources(
    spec: ModelSpec, matrix: Callable[[str, int, int], Matrix]
) -> dict[str, QuantizedSource]:
    """For a model with no files. `matrix` takes a module's name, its inputs and its outputs."""
    sources = {}
    for name, wanted in tensors_by_name(spec).items():
        if name.endswith(".weight") or name == "head":
            options, inputs = _ways_to_store(name, wanted, spec)
            names = next(o for o in options if ("experts" in o[0]) == (wanted.axes[0] == "experts"))
            names = [part if part == _HEAD else f"model.{part}" for part in names]
            source = _quantized_source(names, wanted, inputs, spec, matrix)
            if "router" not in name and any(module.scheme for module in source.experts[0]):
                sources[name] = source
    return sort_hidden_units({}, sources)[1]


def _ways_to_store(
    name: str, tensor: Tensor, spec: ModelSpec
) -> tuple[list[list[str]], tuple[str, ...]]:
    """The lists of names that could make up an array, and the axes that they have last."""
    match = _LAYER_ARRAY.fullmatch(name)
    if not match:
        return _TOP_SOURCES[name][: None if spec.tied_head else 1], tensor.axes[1:]
    layer, array, part = match.groups()
    experts = tensor.shape[0] if tensor.axes[0] == "experts" else 1
    options = [
        [
            f"layers.{layer}.{pattern.format(e=expert, p=part)}"
            for expert in range(experts if "{e}" in patterns[0] else 1)
            for pattern in patterns
        ]
        for patterns in _LAYER_SOURCES[array]
    ]
    return options, _INPUT_AXES[array] if part == "weight" else ()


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
    names: list[str],
    tensor: Tensor,
    inputs: tuple[str, ...],
    spec: ModelSpec,
    matrix: Callable[[str, int, int], Matrix],
) -> QuantizedSource:
    sizes = dict(zip(tensor.axes, tensor.shape, strict=True))
    experts = sizes.pop("experts") if tensor.axes[0] == "experts" else 1
    outputs = tuple(axis for axis in sizes if axis not in inputs)
    taken, given = (Tensor(axes, tuple(map(sizes.__getitem__, axes))) for axes in (inputs, outputs))
    rows = _rows_of_parts(math.prod(given.shape), len(names) // experts, outputs, spec)
    modules = (name.removesuffix(".weight") for name in names)
    matrices = [
        [matrix(next(modules), math.prod(taken.shape), count) for count in rows]
        for _ in range(experts)
    ]
    return QuantizedSource(spec, taken, given, matrices)


def _rows_of_parts(rows: int, parts: int, axes: tuple[str, ...], spec: ModelSpec) -> list[int]:
    shares = [1] * parts
    if "qkv_heads" in axes and parts == 3:
        shares = [spec.heads, spec.kv_heads, spec.kv_heads]
    return [rows * share // sum(shares) for share in shares]


def _source(
    parts: list[Stored], tensor: Tensor, inputs: tuple[str, ...], spec: ModelSpec
) -> Source:
    sizes = dict(zip(tensor.axes, tensor.shape, strict=True))
    axes = (*(axis for axis in tensor.axes if axis not in inputs), *inputs)
    shape = tuple(sizes[axis] for axis in axes)
    # Torch flattens the input axes into one, and the output axes too. Stacked experts keep theirs.
    stacked = shape[:1] if tensor.axes[0] == "experts" and len(parts[0].shape) == 3 else ()
    columns = (math.prod(sizes[axis] for axis in inputs),) if inputs else ()
    rows = math.prod(shape) // math.prod(stacked + columns)
    for part, count in zip(parts, _rows_of_parts(rows, len(parts), axes, spec), strict=True):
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
