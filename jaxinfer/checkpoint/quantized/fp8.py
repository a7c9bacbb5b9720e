"""The settings of the methods that are read only as FP8: "fp8", FBGEMM and NVIDIA ModelOpt."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from jaxinfer.checkpoint.quantized.fields import Names, Tile, one_of
from jaxinfer.checkpoint.quantized.methods import LM_HEAD, Quantization, Scheme, float8_scheme
from jaxinfer.utils.errors import brief

# These are ModelOpt's FP8 algorithms. Its settings do not record the size of a block.
_MODELOPT_TILES = {"FP8": None, "FP8_PER_CHANNEL_PER_TOKEN": None, "FP8_PB_WO": (128, 128)}


class Fp8(Quantization):
    """This also reads `fbgemm_fp8`, which has the same tensors, with a scale for each output."""

    fmt: Annotated[str, one_of("e4m3")] = "e4m3"
    # With "ue8m0", as in DeepSeek V3.1, the scales are floats that are powers of two.
    scale_fmt: Annotated[str | None, one_of("float", "ue8m0", None)] = None
    kv_cache_scheme: Any = None
    weight_block_size: Tile | None = None
    ignored_layers: Names = Field(default=[])
    modules_to_not_convert: Names = Field(default=[])

    def scheme(self, module: str) -> Scheme | None:
        if _is_within(module, [LM_HEAD, *self.ignored_layers, *self.modules_to_not_convert]):
            return None
        return float8_scheme(self.weight_block_size)

    def is_called(self, name: str) -> bool:
        return name in (self.quant_method, "fp8")

    @property
    def quantizes_activations(self) -> bool:
        return True

    @property
    def kv_cache_format(self) -> Any:
        return self.kv_cache_scheme


def _check_algorithm(value: Any) -> str:
    name = str(value).upper()
    if name not in _MODELOPT_TILES:
        known = ", ".join(_MODELOPT_TILES)
        raise ValueError(f"NVIDIA ModelOpt's {brief(value)} is not supported; these are: {known}")
    return name


class ModelOpt(Quantization):
    """Of each two names, hf_quant_config.json has the first and config.json the second."""

    quant_algo: Annotated[str, BeforeValidator(_check_algorithm)]
    exclude_modules: Names = Field([], validation_alias=AliasChoices("exclude_modules", "ignore"))
    kv_cache_quant_algo: Any = Field(
        None, validation_alias=AliasChoices("kv_cache_quant_algo", "kv_cache_scheme")
    )

    def scheme(self, module: str) -> Scheme | None:
        # Older versions list parts of names, such as "router", where newer ones have wildcards.
        excluded = self.exclude_modules
        if _is_within(module, excluded) or any(fnmatchcase(module, name) for name in excluded):
            return None
        return float8_scheme(_MODELOPT_TILES[self.quant_algo])

    def is_called(self, name: str) -> bool:
        return name in ("modelopt", "fp8")

    @property
    def quantizes_activations(self) -> bool:
        return self.quant_algo != "FP8_PB_WO"  # "WO" stands for weight-only.

    @property
    def kv_cache_format(self) -> Any:
        return self.kv_cache_quant_algo


def _is_within(module: str, names: Iterable[str]) -> bool:
    """Only whole parts of the dotted name match, so "mlp.gate" leaves out no "mlp.gate_proj"."""
    return any(f".{name}." in f".{module}." for name in names)
