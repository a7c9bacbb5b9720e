"""The settings of compressed-tensors, the format that llm-compressor writes."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from jaxinfer.checkpoint.quantized.fields import (
    GroupSize,
    Names,
    Section,
    Tile,
    Unsupported,
    integer_coding,
    matches,
    one_of,
    refuse,
    shared_inputs,
)
from jaxinfer.checkpoint.quantized.methods import Layout, Quantization, Scheme, float8_scheme

# NVFP4 has "tensor_group". It passes here, so that the error can name the format.
_STRATEGIES = ("tensor", "channel", "group", "block", "tensor_group")
_MXFP4_GROUP_SIZE = 32


class _Weights(Section):
    num_bits: Annotated[int, one_of(4, 8)] = 8
    type: Annotated[str, one_of("int", "float")] = "int"
    symmetric: bool = True
    strategy: Annotated[str | None, one_of(*_STRATEGIES, None)] = None
    group_size: GroupSize | None = None
    block_structure: Tile | None = None
    actorder: str | bool | None = None

    def integer_scheme(self, layout: Layout) -> Scheme:
        block_outputs, group_size = self.block_structure or (1, shared_inputs(self.group_size))
        act_order = self.actorder in ("group", "dynamic", True)
        coding = integer_coding(self.num_bits)
        return Scheme(layout, coding, group_size, self.symmetric, act_order, block_outputs)


class _ConfigGroup(Section):
    """One of compressed-tensors' `config_groups`: some modules, and how they are stored."""

    targets: list[str]
    weights: _Weights | None  # A group that quantizes only activations has none.
    format: str | None = None
    input_activations: dict[str, Any] | None = None
    output_activations: dict[str, Any] | None = None

    def scheme(self, default_format: str) -> Scheme | None:
        weights = self.weights
        if not weights:
            return None
        layout = self.format or default_format
        kind = f"{weights.type}{weights.num_bits}"
        is_tiled = weights.strategy in ("tensor", "block") or weights.block_structure
        if weights.type == "int" and layout in ("int-quantized", "naive-quantized"):
            return weights.integer_scheme("int-quantized")
        if weights.type == "int" and layout == "pack-quantized" and not is_tiled:
            return weights.integer_scheme("pack-quantized")
        is_plain_float8 = kind == "float8" and weights.symmetric and weights.strategy != "group"
        if is_plain_float8 and layout in ("float-quantized", "naive-quantized"):
            return float8_scheme(weights.block_structure)
        is_mxfp4 = (
            kind == "float4" and weights.symmetric and weights.group_size == _MXFP4_GROUP_SIZE
        )
        if is_mxfp4 and layout == "mxfp4-pack-quantized":
            return Scheme("mxfp4", "mxfp4", _MXFP4_GROUP_SIZE)
        raise ValueError(
            f"format {layout!r} with {kind} weights by {weights.strategy} is not supported; these "
            "are: int-quantized, pack-quantized by group or channel, symmetric float8, and "
            "mxfp4-pack-quantized in groups of 32"
        )


def _refuse_sparse_storage(sparsity: Any) -> None:
    is_stored_dense = isinstance(sparsity, dict) and sparsity.get("format") == "dense"
    if not is_stored_dense:
        refuse(sparsity)


class CompressedTensors(Quantization):
    sparsity_config: Annotated[None, BeforeValidator(_refuse_sparse_storage)] = None
    transform_config: Unsupported = None
    kv_cache_scheme: dict[str, Any] | None = None
    format: str = "pack-quantized"
    config_groups: dict[str, _ConfigGroup]
    ignore: Names = Field(default=[])

    def model_post_init(self, context: Any) -> None:
        for group in self.config_groups.values():
            group.scheme(self.format)  # This raises if the group's format is not supported.

    def is_called(self, name: str) -> bool:
        schemes = [group.scheme(self.format) for group in self.config_groups.values()]
        has_float8 = any(scheme and scheme.coding == "float8" for scheme in schemes)
        return super().is_called(name) or (name == "fp8" and has_float8)

    @property
    def quantizes_activations(self) -> bool:
        groups = self.config_groups.values()
        return any(group.input_activations or group.output_activations for group in groups)

    @property
    def kv_cache_format(self) -> Any:
        return self.kv_cache_scheme

    def scheme(self, module: str) -> Scheme | None:
        def match_rank(target: str) -> int:
            """A name outranks a pattern, which outranks the class. No match is 0."""
            if target.startswith("re:"):
                return 2 if matches(target.removeprefix("re:"), module) else 0
            if target == module:
                return 3
            return 1 if target == "Linear" else 0

        ranked = [
            (match_rank(target), group)
            for group in self.config_groups.values()
            for target in group.targets
        ]
        rank, best = max(ranked, key=lambda pair: pair[0], default=(0, None))
        if not best or not rank or any(map(match_rank, self.ignore)):
            return None
        return best.scheme(self.format)
