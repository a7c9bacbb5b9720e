"""The settings of each quantization method, with the field names that its library writes.

Validation refuses whatever is not implemented, so that no checkpoint is read wrongly.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, PositiveInt

from jaxinfer.config.base import Settings
from jaxinfer.utils.errors import brief
from pallas_kernels import Coding

# "gptq" and "autogptq" are GPTQ's version 1, as GPTQModel and AutoGPTQ write its zero points.
Layout = Literal["gptq", "autogptq", "gptq_v2", "awq", "pack-quantized", "float8"]
GroupSize = Annotated[int, Field(ge=-1)]
Tile = Annotated[
    tuple[PositiveInt, PositiveInt],
    BeforeValidator(lambda tile: tile.split("x") if isinstance(tile, str) else tile),  # "128x128"
]
LM_HEAD = "lm_head"


@dataclass(frozen=True)
class Scheme:
    """How one module is stored."""

    layout: Layout
    coding: Coding
    group_size: int | None = None  # So many inputs share a scale. None means all of them.
    symmetric: bool = True
    act_order: bool = False  # Whether a group's inputs are scattered, as `g_idx` records.
    block_outputs: int = 1  # So many outputs share a scale.


def _one_of(*choices: Any) -> Any:
    def check(value: Any) -> Any:
        value = value.lower() if isinstance(value, str) else value
        if value not in choices:
            known = ", ".join(repr(choice) for choice in choices if choice is not None)
            raise ValueError(f"{brief(value)} is not supported; these are: {known}")
        return value

    return BeforeValidator(check)


def _refuse(value: Any) -> None:
    if value:
        raise ValueError(f"{brief(value)} is not supported")


# A field of this type names a feature that is not implemented, so it must be empty.
Unsupported = Annotated[None, BeforeValidator(_refuse)]
Names = Annotated[list[str], BeforeValidator(lambda names: names or [])]


class _Section(Settings):
    """Settings that ignore unknown keys, since libraries also record how they calibrated."""

    model_config = ConfigDict(extra="ignore")


class Quantization(_Section):
    """A checkpoint's `quantization_config`. Each method is a subclass."""

    quant_method: str

    def scheme(self, module: str) -> Scheme | None:
        """Returns how a module is stored, or None if the settings leave it unquantized."""
        raise NotImplementedError

    def is_called(self, name: str) -> bool:
        """Whether `quantization=name` is a right name for this checkpoint."""
        return name == self.quant_method


class Gptq(Quantization):
    bits: Annotated[int, _one_of(4, 8)] = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(-1, validation_alias=AliasChoices("group_size", "q_group_size"))
    desc_act: bool = False
    sym: bool = False  # Without this key, the stored zero points are used.
    format: Annotated[str, _one_of("gptq", "gptq_v2")] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    # A config may have both keys, and then `format` must be a supported one too.
    second_format: Annotated[str, _one_of("gptq", "gptq_v2")] = Field("gptq", alias="format")
    pack_dtype: Annotated[str, _one_of("int32")] = "int32"
    lm_head: bool = False
    dynamic: dict[str, dict[str, Any] | bool | None] | None = None
    meta: dict[str, Any] | None = None
    is_marlin_format: Unsupported = None
    adapter: Unsupported = None
    rotation: Unsupported = None

    def scheme(self, module: str) -> Scheme | None:
        if module.endswith(LM_HEAD) and not self.lm_head:
            return None
        settings = self._with_dynamic_rule(module)
        if settings is None:
            return None
        layout: Layout = "gptq_v2"
        if settings.format == "gptq":
            by_gptqmodel = "gptqmodel" in str((self.meta or {}).get("quantizer"))
            layout = "gptq" if by_gptqmodel else "autogptq"
        coding = _integer_coding(settings.bits)
        return Scheme(
            layout, coding, _group_size(settings.group_size), settings.sym, settings.desc_act
        )

    def _with_dynamic_rule(self, module: str) -> "Gptq | None":
        """Applies the first `dynamic` rule that matches. Returns None if it excludes the module."""
        for pattern, changes in (self.dynamic or {}).items():
            if not _matches(pattern.removeprefix("+:").removeprefix("-:"), module):
                continue
            if pattern.startswith("-:") or changes is False:
                return None
            try:
                return Gptq(**self.model_dump() | (changes if isinstance(changes, dict) else {}))
            except ValueError as error:
                raise ValueError(f"the `dynamic` rule for {module}: {error}") from None
        return self


def _refuse_llm_awq(backend: Any) -> None:
    """llm-awq packs its weights in another way. Any other backend only names a kernel."""
    if backend == "llm-awq":
        _refuse(backend)


class Awq(Quantization):
    bits: Annotated[int, _one_of(4)] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Annotated[str, _one_of("gemm")] = Field(
        "gemm", validation_alias=AliasChoices("version", "format")
    )
    backend: Annotated[None, BeforeValidator(_refuse_llm_awq)] = None
    modules_to_not_convert: Names = Field(default=[])

    def scheme(self, module: str) -> Scheme | None:
        if module.endswith(LM_HEAD) or any(name in module for name in self.modules_to_not_convert):
            return None
        return Scheme("awq", "int4", _group_size(self.group_size), symmetric=False)


class Fp8(Quantization):
    fmt: Annotated[str, _one_of("e4m3")] = "e4m3"
    scale_fmt: Annotated[str | None, _one_of("float", None)] = None
    kv_cache_scheme: Unsupported = None
    weight_block_size: Tile | None = None
    ignored_layers: Names = Field(default=[])
    modules_to_not_convert: Names = Field(default=[])

    def scheme(self, module: str) -> Scheme | None:
        names = [LM_HEAD, *self.ignored_layers, *self.modules_to_not_convert]
        if any(f".{name}." in f".{module}." for name in names):
            return None
        return _float8_scheme(self.weight_block_size)


class _Weights(_Section):
    num_bits: Annotated[int, _one_of(4, 8)] = 8
    type: Annotated[str, _one_of("int", "float")] = "int"
    symmetric: bool = True
    strategy: Annotated[str | None, _one_of("tensor", "channel", "group", "block", None)] = None
    group_size: GroupSize | None = None
    block_structure: Tile | None = None
    actorder: str | bool | None = None


class _ConfigGroup(_Section):
    """One of compressed-tensors' `config_groups`: some modules, and how they are stored."""

    targets: list[str]
    weights: _Weights
    format: str | None = None
    input_activations: dict[str, Any] | None = None
    output_activations: Unsupported = None

    def scheme(self, default_format: str) -> Scheme:
        weights = self.weights
        layout = self.format or default_format
        kind = f"{weights.type}{weights.num_bits}"
        if kind == "float8" and layout in ("float-quantized", "naive-quantized"):
            if weights.symmetric and weights.strategy != "group":
                return _float8_scheme(weights.block_structure)
        elif weights.type == "int" and layout == "pack-quantized":
            if self.input_activations:
                raise ValueError(f"{kind} weights with input_activations are not supported")
            if weights.strategy in ("group", "channel", None):
                size = _group_size(weights.group_size)
                coding = _integer_coding(weights.num_bits)
                act_order = weights.actorder in ("group", "dynamic", True)
                return Scheme("pack-quantized", coding, size, weights.symmetric, act_order)
        raise ValueError(
            f"format {layout!r} with {kind} weights by {weights.strategy} is not supported; these "
            "are: pack-quantized int4 and int8 by group or channel, and symmetric float8"
        )


def _refuse_sparse_storage(sparsity: Any) -> None:
    is_stored_dense = isinstance(sparsity, dict) and sparsity.get("format") == "dense"
    if not is_stored_dense:
        _refuse(sparsity)


class CompressedTensors(Quantization):
    sparsity_config: Annotated[None, BeforeValidator(_refuse_sparse_storage)] = None
    transform_config: Unsupported = None
    kv_cache_scheme: Unsupported = None
    format: str = "pack-quantized"
    config_groups: dict[str, _ConfigGroup]
    ignore: Names = Field(default=[])

    def model_post_init(self, context: Any) -> None:
        for group in self.config_groups.values():
            group.scheme(self.format)  # This raises if the group's format is not supported.

    def is_called(self, name: str) -> bool:
        has_floats = any(group.weights.type == "float" for group in self.config_groups.values())
        return super().is_called(name) or (name == "fp8" and has_floats)

    def scheme(self, module: str) -> Scheme | None:
        def match_rank(target: str) -> int:
            """A name outranks a pattern, which outranks the class. No match is 0."""
            if target.startswith("re:"):
                return 2 if _matches(target.removeprefix("re:"), module) else 0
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


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.match(pattern, module))
    except re.error as error:
        raise ValueError(f"the quantization settings' pattern {brief(pattern)}: {error}") from None


def _integer_coding(bits: int) -> Coding:
    return "int4" if bits == 4 else "int8"


def _group_size(size: int | None) -> int | None:
    """Libraries write -1 where all inputs share one scale."""
    return size if size and size > 0 else None


def _float8_scheme(tile: tuple[int, int] | None) -> Scheme:
    block_outputs, group_size = tile or (1, None)
    return Scheme("float8", "float8", group_size, block_outputs=block_outputs)
