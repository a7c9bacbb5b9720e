"""Matches the tensors of a transformers checkpoint to jaxinfer's weights.

One weight may be fused from several stored tensors, its parts: q_proj, k_proj and v_proj, for
example, or a tensor for each expert. A family's `tensor_names` list them.
"""

import dataclasses
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxinfer.checkpoint.quantized.act_order import sort_mlp_units
from jaxinfer.checkpoint.quantized.matrices import (
    Matrix,
    ModuleReader,
    is_kv_cache_scale,
    is_quantized,
)
from jaxinfer.checkpoint.quantized.methods import Quantization
from jaxinfer.checkpoint.quantized.packing import QuantizedSource
from jaxinfer.checkpoint.sources import (
    FLOAT_DTYPES,
    DenseSource,
    StoredTensor,
    WeightSources,
    require_floats,
    tensors_by_name,
)
from jaxinfer.model.family import TensorNames
from jaxinfer.model.sharding import is_sharded
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor

logger = logging.getLogger(__name__)

_PREFIX = re.compile(r"^(_orig_mod\.|language_model\.|model\.)*")
_IGNORED = re.compile(r"rotary_emb\.inv_freq$|^vision_tower\.|^multi_modal_projector\.")
_LAYER_ARRAY = re.compile(r"(layers\.\d+\.)(.*?)(?:\.(weight|bias))?")

# This takes a module's name and its numbers of inputs and outputs.
MakeMatrix = Callable[[str, int, int], Matrix]


def in_transformers_layout(
    tensors: Iterable[StoredTensor],
    spec: ModelSpec,
    tensor_names: TensorNames,
    quantization: Quantization | None = None,
) -> WeightSources:
    """Finds the stored tensors of each weight, and checks every name and shape against the spec."""
    stored = _index_by_name(tensors)
    spec, tensor_names = _settle_tied_head(stored, spec, tensor_names)

    dense = {}
    quantized = {}
    used: set[str] = set()

    def make_matrix(module: str, num_inputs: int, num_outputs: int) -> Matrix:
        assert quantization
        return ModuleReader(module, num_inputs, num_outputs, stored, used).matrix(quantization)

    for name, tensor in tensors_by_name(spec).items():
        options = _ways_to_store(name, tensor, tensor_names)
        parts = next((option for option in options if _is_stored(option[0], stored)), options[0])
        if packed := [part for part in parts if _is_stored_quantized(part, stored)]:
            module = packed[0].removesuffix(".weight")
            if not quantization:
                raise ValueError(
                    f"{module} is stored quantized, but neither config.json nor a "
                    "quantize_config.json or hf_quant_config.json says how"
                )
            if name == "embedding":
                raise ValueError(f"{module} is stored quantized, which is not supported")
            quantized[name] = _quantized_source(parts, tensor, spec.dtype, make_matrix)
            continue
        if missing := [part for part in parts if part not in stored]:
            raise ValueError(f"the checkpoint lacks the tensor {missing[0]}")
        dense[name] = _dense_source([stored[part] for part in parts], tensor)
        used |= {stored[part].name for part in parts}

    if quantization:
        used |= {tensor.name for name, tensor in stored.items() if is_kv_cache_scale(name)}
    _require_all_used(stored, used)
    if quantization and not quantized:
        logger.warning("the model has quantization settings, but none of its weights is quantized")
    return WeightSources(spec, *sort_mlp_units(dense, quantized))


def quantized_sources(
    spec: ModelSpec, tensor_names: TensorNames, make_matrix: MakeMatrix
) -> dict[str, QuantizedSource]:
    """Builds the quantized weights of a model that has no files, from `make_matrix`'s modules."""
    sources = {}
    for name, tensor in tensors_by_name(spec).items():
        if not tensor.input_axes or name == "embedding":
            continue
        options = _ways_to_store(name, tensor, tensor_names)
        parts = next(option for option in options if ("experts" in option[0]) == tensor.has_experts)
        parts = [part if name == "head" else f"model.{part}" for part in parts]
        source = _quantized_source(parts, tensor, spec.dtype, make_matrix)
        if "router" not in name and any(module.scheme for module in source.experts[0]):
            sources[name] = source
    _, sources = sort_mlp_units({}, sources)
    return sources


def _index_by_name(tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    """Keys the text model's tensors by name, without prefixes such as "model."."""
    stored: dict[str, StoredTensor] = {}
    for tensor in tensors:
        name = _PREFIX.sub("", tensor.name)
        if _IGNORED.search(name):
            continue
        if name in stored:
            raise ValueError(f"the checkpoint has {tensor.name} twice")
        stored[name] = tensor
    return stored


def _require_all_used(stored: Mapping[str, StoredTensor], used: set[str]) -> None:
    """A tensor that no weight uses means that the model is not what its config says."""
    unused = [
        tensor.name
        for name, tensor in stored.items()
        if tensor.name not in used and not _is_zero_placeholder(name, stored)
    ]
    if unused:
        raise ValueError(
            f"the checkpoint has {len(unused)} tensors that its config.json does not describe, "
            f"such as {min(unused)}"
        )


def _settle_tied_head(
    stored: dict[str, StoredTensor], spec: ModelSpec, tensor_names: TensorNames
) -> tuple[ModelSpec, TensorNames]:
    """Decides from the tensors whether the LM head is tied to the embedding.

    Fine-tunes sometimes train a separate head and leave `tie_word_embeddings` set. A head that
    only repeats the embedding is removed from `stored`.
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
    """Returns each list of stored tensors' names that could make up this weight."""
    match = _LAYER_ARRAY.fullmatch(name)
    prefix, array, param = match.groups() if match else ("", name, None)
    if array not in tensor_names:
        raise ValueError(f"the family's tensor names lack {array!r}")
    options = []
    for option in tensor_names[array]:
        patterns = (option,) if isinstance(option, str) else option
        is_by_expert = "{expert}" in patterns[0] and tensor.has_experts
        experts = range(tensor.shape[0] if is_by_expert else 1)
        options.append(
            [
                prefix + pattern.format(expert=expert, param=param)
                for expert in experts
                for pattern in patterns
            ]
        )
    return options


def _is_stored(name: str, stored: Mapping[str, StoredTensor]) -> bool:
    return name in stored or _is_stored_quantized(name, stored)


def _is_stored_quantized(name: str, stored: Mapping[str, StoredTensor]) -> bool:
    return name.endswith(".weight") and is_quantized(name.removesuffix(".weight"), stored)


def _is_zero_placeholder(name: str, stored: Mapping[str, StoredTensor]) -> bool:
    """Older libraries wrote zeros for the biases and the zero points that a module lacks."""
    module, _, suffix = name.rpartition(".")
    optional = suffix in ("bias", "weight_zero_point") and is_quantized(module, stored)
    readable = stored[name].dtype in (*FLOAT_DTYPES, "int8", "int32")
    return optional and readable and not stored[name].read().any()


def _quantized_source(
    names: list[str], tensor: Tensor, dtype: str, make_matrix: MakeMatrix
) -> QuantizedSource:
    """Describes a weight whose stored modules have these names, listed expert by expert."""
    sizes = tensor.sizes
    num_experts = sizes.pop(tensor.axes[0]) if tensor.has_experts else 1

    def with_axes(axes: tuple[str, ...]) -> Tensor:
        return Tensor(axes, tuple(sizes[axis] for axis in axes), heads=tensor.heads)

    inputs = with_axes(tensor.input_axes)
    outputs = with_axes(tuple(axis for axis in sizes if axis not in tensor.input_axes))
    num_inputs = math.prod(inputs.shape)
    part_sizes = _part_sizes(math.prod(outputs.shape), len(names) // num_experts, tensor)
    modules = (name.removesuffix(".weight") for name in names)
    matrices = [
        [make_matrix(next(modules), num_inputs, num_outputs) for num_outputs in part_sizes]
        for _ in range(num_experts)
    ]
    is_parallel = tensor.has_experts and is_sharded(tensor.axes[0])
    return QuantizedSource(dtype, inputs, outputs, matrices, expert_parallel=is_parallel)


def _part_sizes(num_rows: int, num_parts: int, tensor: Tensor) -> list[int]:
    """Divides a fused weight's rows among its parts, which are equal except in a fused QKV."""
    ratios = [1] * num_parts
    if tensor.heads and "qkv_heads" in tensor.axes and num_parts == 3:
        ratios = [tensor.heads.num_heads, tensor.heads.num_kv_heads, tensor.heads.num_kv_heads]
    return [num_rows * ratio // sum(ratios) for ratio in ratios]


def _dense_source(parts: list[StoredTensor], tensor: Tensor) -> DenseSource:
    """Checks the shapes of the tensors that make up a weight, and returns how to read it."""
    sizes = tensor.sizes
    input_axes = tensor.input_axes
    output_axes = tuple(axis for axis in tensor.axes if axis not in input_axes)
    stored_axes = output_axes + input_axes
    shape = tuple(sizes[axis] for axis in stored_axes)
    # Torch flattens the input axes into one, and the output axes too. Stacked experts keep theirs.
    is_stacked = tensor.has_experts and len(parts[0].shape) == 3
    expert_shape = shape[:1] if is_stacked else ()
    input_shape = (math.prod(sizes[axis] for axis in input_axes),) if input_axes else ()
    total_rows = math.prod(shape) // math.prod(expert_shape + input_shape)
    for part, num_rows in zip(parts, _part_sizes(total_rows, len(parts), tensor), strict=True):
        require_floats(part)
        expected = (*expert_shape, num_rows, *input_shape)
        if part.shape != expected:
            raise ValueError(
                f"{part.name} has the shape {list(part.shape)}, but config.json implies "
                f"{list(expected)}"
            )
    return DenseSource(stored_axes, partial(_read_fused, parts, shape))


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first.shape == second.shape and bool((first.read() == second.read()).all())


def _read_fused(parts: list[StoredTensor], shape: tuple[int, ...]) -> Any:
    arrays = [part.read() for part in parts]
    if len({array.dtype for array in arrays}) > 1:
        arrays = [array.astype(np.float32) for array in arrays]
    numpy = arrays[0].__array_namespace__()  # JAX's arrays stay on their devices.
    fused = numpy.concatenate(arrays) if len(arrays) > 1 else arrays[0]
    return fused.reshape(shape)
