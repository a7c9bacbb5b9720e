"""Matches the tensors of a transformers checkpoint to jaxinfer's weights."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from jaxinfer.checkpoint.parts import Parts, dense_source, ways_to_store
from jaxinfer.checkpoint.quantized.act_order import sort_mlp_units
from jaxinfer.checkpoint.quantized.dequantize import dequantize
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
    tensors_by_name,
)
from jaxinfer.model.family import Family
from jaxinfer.model.sharding import is_sharded
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor, describe_weights

_PREFIX = re.compile(r"^(_orig_mod\.|language_model\.|model\.|transformer\.|gpt_neox\.)*")
# The parts of multimodal models that are not run.
_TOWERS = (
    "vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio|vision_embedder"
)

# This takes a module's name and its numbers of inputs and outputs.
MakeMatrix = Callable[[str, int, int], Matrix]


def in_transformers_layout(
    tensors: Iterable[StoredTensor],
    spec: ModelSpec,
    family: Family,
    quantization: Quantization | None = None,
) -> WeightSources:
    """Finds the stored tensors of each weight, and checks every name and shape against the spec."""
    if quantization:
        tensors = quantization.by_module(tensors)
    stored = index_by_name(tensors, spec, family)
    spec, family = settle_tied_head(stored, spec, family)

    dense = {}
    quantized = {}
    used: set[str] = set()

    def make_matrix(module: str, num_inputs: int, num_outputs: int) -> Matrix:
        assert quantization
        return ModuleReader(module, num_inputs, num_outputs, stored, used).matrix(quantization)

    for name, tensor in tensors_by_name(spec).items():
        parts = _find_parts(name, tensor, spec, family, stored)
        if packed := [part for part in parts.names if _is_stored_quantized(part, stored)]:
            module = packed[0].removesuffix(".weight")
            if not quantization:
                raise ValueError(
                    f"{module} is stored quantized, but neither config.json nor a "
                    "quantize_config.json or hf_quant_config.json says how"
                )
            if name == "embedding":
                raise ValueError(f"{module} is stored quantized, which is not supported")
            source = _quantized_source(parts, tensor, spec.dtype, make_matrix)
            if name == "head" or name.endswith(".weight"):
                quantized[name] = source
            else:  # Only a `Linear` can multiply by packed codes.
                dense[name] = DenseSource(tensor.axes, partial(dequantize, source, tensor))
            continue
        if missing := [part for part in parts.names if part not in stored]:
            raise ValueError(f"the checkpoint lacks the tensor {missing[0]}")
        dense[name] = dense_source(parts, [stored[part] for part in parts.names], tensor)
        used |= {stored[part].name for part in parts.names}

    if quantization:
        used |= {tensor.name for name, tensor in stored.items() if is_kv_cache_scale(name)}
    _require_all_used(stored, used)
    return WeightSources(spec, *sort_mlp_units(dense, quantized))


def stored_uses(
    tensors: Iterable[StoredTensor], spec: ModelSpec, family: Family
) -> dict[str, tuple[Tensor, Parts]]:
    """For each tensor of a dense checkpoint that the model uses, the weight that it is part of."""
    stored = index_by_name(tensors, spec, family)
    uses: dict[str, tuple[Tensor, Parts]] = {}
    for name, tensor in tensors_by_name(spec).items():
        parts = _find_parts(name, tensor, spec, family, stored)
        uses |= {stored[part].name: (tensor, parts) for part in parts.names if part in stored}
    return uses


def without_prefix(name: str) -> str:
    """A stored name as a family's `tensor_names` has it, without "model." and the like."""
    return _PREFIX.sub("", name)


def unused_names(spec: ModelSpec, family: Family) -> list[str]:
    """Regular expressions for the start of those names, without a prefix, that are not read."""
    return [rf"({_TOWERS})\.", r".*rotary_emb\.inv_freq$", *family.unused_tensors(spec)]


def quantized_sources(
    spec: ModelSpec, family: Family, make_matrix: MakeMatrix
) -> dict[str, QuantizedSource]:
    """Builds the quantized weights of a model that has no files, from `make_matrix`'s modules."""
    sources = {}
    for name, tensor in tensors_by_name(spec).items():
        if not tensor.quantizable and name != "head":
            continue
        parts = ways_to_store(name, tensor, spec, family)[0]
        if name != "head":
            parts = dataclasses.replace(parts, names=[f"model.{part}" for part in parts.names])
        source = _quantized_source(parts, tensor, spec.dtype, make_matrix)
        if any(module.scheme for module in source.experts[0]):
            sources[name] = source
    _, sources = sort_mlp_units({}, sources)
    return sources


def index_by_name(
    tensors: Iterable[StoredTensor], spec: ModelSpec, family: Family
) -> dict[str, StoredTensor]:
    """Keys the text model's tensors by name, without prefixes such as "model."."""
    unused = re.compile("|".join(unused_names(spec, family)))
    stored: dict[str, StoredTensor] = {}
    for tensor in tensors:
        name = without_prefix(tensor.name)
        if unused.match(name):
            continue
        if name in stored:
            raise ValueError(f"the checkpoint has {tensor.name} twice")
        stored[name] = tensor
    return stored


def _find_parts(
    name: str, tensor: Tensor, spec: ModelSpec, family: Family, stored: Mapping[str, StoredTensor]
) -> Parts:
    """Returns the first way that the checkpoint has, or else the one to name in an error."""
    ways = ways_to_store(name, tensor, spec, family)
    return next((parts for parts in ways if _is_stored(parts.names[0], stored)), ways[0])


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


def settle_tied_head(
    stored: dict[str, StoredTensor], spec: ModelSpec, family: Family
) -> tuple[ModelSpec, Family]:
    """Decides from the tensors whether the LM head is tied to the embedding.

    Fine-tunes sometimes train a separate head and leave `tie_word_embeddings` set. A head that
    only repeats the embedding is removed from `stored`.
    """
    if not spec.tied_head:
        return spec, family
    table = describe_weights(spec).embedding
    (head,) = _find_parts("head", table, spec, family, stored).names
    (embedding,) = _find_parts("embedding", table, spec, family, stored).names
    has_both = head in stored and embedding in stored
    if _is_stored_quantized(head, stored) or (
        has_both and not _equal(stored[head], stored[embedding])
    ):
        return dataclasses.replace(spec, tied_head=False), family
    if has_both:
        del stored[head]
    # A checkpoint may keep the shared tensor under either name.
    tensor_names = {**family.tensor_names, "embedding": [embedding, head]}
    return spec, dataclasses.replace(family, tensor_names=tensor_names)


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
    parts: Parts, tensor: Tensor, dtype: str, make_matrix: MakeMatrix
) -> QuantizedSource:
    def with_axes(axes: tuple[str, ...]) -> Tensor:
        return Tensor(axes, tuple(tensor.sizes[axis] for axis in axes), heads=tensor.heads)

    inputs = with_axes(tensor.input_axes)
    num_inputs = math.prod(inputs.shape)
    modules = (name.removesuffix(".weight") for name in parts.names)
    matrices = [
        [make_matrix(next(modules), num_inputs, num_outputs) for num_outputs in parts.num_rows]
        for _ in range(tensor.shape[0] if tensor.has_experts else 1)
    ]
    return QuantizedSource(
        dtype,
        inputs,
        with_axes(tensor.output_axes),
        matrices,
        output_order=parts.order,
        expert_parallel=tensor.has_experts and is_sharded(tensor.axes[0]),
    )


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first.shape == second.shape and bool((first.read() == second.read()).all())
