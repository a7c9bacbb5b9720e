"""What a checkpoint says about its quantization. A layout that is not implemented is refused."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, PositiveInt

from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.config.base import Settings
from jaxinfer.utils.errors import brief
from pallas_kernels import Coding

Layout = Literal["gptq", "autogptq", "gptq_v2", "awq", "pack-quantized", "float8"]
GroupSize = Annotated[int, Field(ge=-1)]
Tile = Annotated[
    tuple[PositiveInt, PositiveInt],
    BeforeValidator(lambda tile: tile.split("x") if isinstance(tile, str) else tile),  # "128x128"
]
HEAD = "lm_head"


@dataclass(frozen=True)
class Scheme:
    """How one module is stored."""

    layout: Layout
    coding: Coding
    group_size: int | None = None  # inputs that share a scale; None for all
    symmetric: bool = True
    act_order: bool = False
    block_outputs: int = 1  # outputs that share a scale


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


Absent = Annotated[None, BeforeValidator(_refuse)]
Names = Annotated[list[str], BeforeValidator(lambda names: names or [])]


class _Section(Settings):
    """Libraries also record how they calibrated, which does not concern reading."""

    model_config = ConfigDict(extra="ignore")


class Quantization(_Section):
    quant_method: str

    def scheme(self, module: str) -> Scheme | None:
        """None for a module that the settings leave unquantized."""
        raise NotImplementedError

    def is_called(self, name: str) -> bool:
        return name == self.quant_method


class Gptq(Quantization):
    bits: Annotated[int, _one_of(4, 8)] = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(-1, validation_alias=AliasChoices("group_size", "q_group_size"))
    desc_act: bool = False
    sym: bool = False  # if it is not said, the stored zeros are used
    format: Annotated[str, _one_of("gptq", "gptq_v2")] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    second_format: Annotated[str, _one_of("gptq", "gptq_v2")] = Field("gptq", alias="format")
    pack_dtype: Annotated[str, _one_of("int32")] = "int32"
    lm_head: bool = False
    dynamic: dict[str, dict[str, Any] | bool | None] | None = None
    meta: dict[str, Any] | None = None
    is_marlin_format: Absent = None
    adapter: Absent = None
    rotation: Absent = None

    def scheme(self, module: str) -> Scheme | None:
        if module.endswith(HEAD) and not self.lm_head:
            return None
        own = self
        for pattern, changes in (self.dynamic or {}).items():
            if _matches(pattern.removeprefix("+:").removeprefix("-:"), module):
                if pattern.startswith("-:") or changes is False:
                    return None
                try:
                    own = Gptq(**self.model_dump() | (changes if isinstance(changes, dict) else {}))
                except ValueError as error:
                    raise ValueError(f"the `dynamic` rule for {module}: {error}") from None
                break
        layout: Layout = "gptq_v2"
        if own.format == "gptq":
            by_gptqmodel = "gptqmodel" in str((self.meta or {}).get("quantizer"))
            layout = "gptq" if by_gptqmodel else "autogptq"
        return Scheme(layout, _integers(own.bits), _group(own.group_size), own.sym, own.desc_act)


class Awq(Quantization):
    bits: Annotated[int, _one_of(4)] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Annotated[str, _one_of("gemm")] = Field(
        "gemm", validation_alias=AliasChoices("version", "format")
    )
    backend: Annotated[None, BeforeValidator(lambda name: _refuse(name == "llm-awq" and name))] = (
        None
    )
    modules_to_not_convert: Names = Field(default=[])

    def scheme(self, module: str) -> Scheme | None:
        if module.endswith(HEAD) or any(name in module for name in self.modules_to_not_convert):
            return None
        return Scheme("awq", "int4", _group(self.group_size), symmetric=False)


class Fp8(Quantization):
    fmt: Annotated[str, _one_of("e4m3")] = "e4m3"
    scale_fmt: Annotated[str | None, _one_of("float", None)] = None
    kv_cache_scheme: Absent = None
    weight_block_size: Tile | None = None
    ignored_layers: Names = Field(default=[])
    modules_to_not_convert: Names = Field(default=[])

    def scheme(self, module: str) -> Scheme | None:
        names = [HEAD, *self.ignored_layers, *self.modules_to_not_convert]
        if any(f".{name}." in f".{module}." for name in names):
            return None
        return _float8(self.weight_block_size)


class _Weights(_Section):
    num_bits: Annotated[int, _one_of(4, 8)] = 8
    type: Annotated[str, _one_of("int", "float")] = "int"
    symmetric: bool = True
    strategy: Annotated[str | None, _one_of("tensor", "channel", "group", "block", None)] = None
    group_size: GroupSize | None = None
    block_structure: Tile | None = None
    actorder: str | bool | None = None


class _Group(_Section):
    targets: list[str]
    weights: _Weights
    format: str | None = None
    input_activations: dict[str, Any] | None = None
    output_activations: Absent = None

    def scheme(self, default_format: str) -> Scheme:
        weights, layout = self.weights, self.format or default_format
        kind = f"{weights.type}{weights.num_bits}"
        if kind == "float8" and layout in ("float-quantized", "naive-quantized"):
            if weights.symmetric and weights.strategy != "group":
                return _float8(weights.block_structure)
        elif weights.type == "int" and layout == "pack-quantized":
            if self.input_activations:
                raise ValueError(f"{kind} weights with input_activations are not supported")
            if weights.strategy in ("group", "channel", None):
                size, coding = _group(weights.group_size), _integers(weights.num_bits)
                act_order = weights.actorder in ("group", "dynamic", True)
                return Scheme("pack-quantized", coding, size, weights.symmetric, act_order)
        raise ValueError(
            f"format {layout!r} with {kind} weights by {weights.strategy} is not supported; these "
            "are: pack-quantized int4 and int8 by group or channel, and symmetric float8"
        )


def _unless_dense(sparsity: Any) -> None:
    _refuse(not (isinstance(sparsity, dict) and sparsity.get("format") == "dense") and sparsity)


class CompressedTensors(Quantization):
    sparsity_config: Annotated[None, BeforeValidator(_unless_dense)] = None
    transform_config: Absent = None
    kv_cache_scheme: Absent = None
    format: str = "pack-quantized"
    config_groups: dict[str, _Group]
    ignore: Names = Field(default=[])

    def model_post_init(self, context: Any) -> None:
        for group in self.config_groups.values():
            group.scheme(self.format)

    def is_called(self, name: str) -> bool:
        floats = any(group.weights.type == "float" for group in self.config_groups.values())
        return super().is_called(name) or (name == "fp8" and floats)

    def scheme(self, module: str) -> Scheme | None:
        def closeness(target: str) -> int:
            """A name outranks a pattern, which outranks the class."""
            if target.startswith("re:"):
                return 2 * _matches(target[3:], module)
            return 3 if target == module else target == "Linear"

        found = [(closeness(t), g) for g in self.config_groups.values() for t in g.targets]
        rank, group = max(found, key=lambda pair: pair[0], default=(0, None))
        if not group or not rank or any(map(closeness, self.ignore)):
            return None
        return group.scheme(self.format)


METHODS: dict[str, type[Quantization]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
}


def find_settings(files: ModelFiles, config: dict[str, Any]) -> tuple[str, Any] | None:
    """Where the checkpoint has its quantization settings, and what they are."""
    for key in ("quantization_config", "compression_config"):
        if values := config.get(key):
            # MLX writes its settings twice, and they would pass for old GPTQ ones.
            is_mlx = isinstance(values, dict) and values == config.get("quantization")
            return f"config.json's {key}", {"quant_method": "mlx"} | values if is_mlx else values
    for name in ("quantize_config.json", "quant_config.json"):
        if values := files.read_json(name):
            return name, values
    if values := files.read_json("hf_quant_config.json"):
        return "hf_quant_config.json", values | {"quant_method": "modelopt"}
    return None


def parse_settings(where: str, values: Any) -> Quantization:
    if not isinstance(values, dict):
        raise ValueError(f"{where} should be a mapping, not {brief(values)}")
    method = str(values.get("quant_method") or _unnamed_method(where, values)).lower()
    values = {key: value for key, value in values.items() if value is not None}
    if method not in METHODS:
        maker = " (NVIDIA ModelOpt)" if method.startswith("modelopt") else ""
        raise ValueError(
            f"{where}: {brief(method)} quantization{maker} is not supported; these are: "
            f"{', '.join(METHODS)}"
        )
    try:
        return METHODS[method](**values | {"quant_method": method})
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _unnamed_method(where: str, values: dict[str, Any]) -> str:
    """Older libraries did not name themselves, but each writes a key of its own."""
    signs = {
        "quant_algo": "modelopt",
        "zero_point": "awq",
        "w_bit": "awq",
        "llm_int8_threshold": "bitsandbytes",
        "bits": "gptq",
    }
    for key, method in signs.items():
        if key in values:
            return method
    raise ValueError(f"{where} has no quant_method; these are supported: {', '.join(METHODS)}")


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.match(pattern, module))
    except re.error as error:
        raise ValueError(f"the quantization settings' pattern {brief(pattern)}: {error}") from None


def _integers(bits: int) -> Coding:
    return "int4" if bits == 4 else "int8"


def _group(size: int | None) -> int | None:
    return size if size and size > 0 else None


def _float8(tile: tuple[int, int] | None) -> Scheme:
    outputs, inputs = tile or (1, None)
    return Scheme("float8", "float8", inputs, block_outputs=outputs)
