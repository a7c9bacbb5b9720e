"""What a PEFT adapter does to each of transformers' modules. It refuses all else by name."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import ConfigDict, Field, field_validator

from jaxinfer.checkpoint.adapters.peft_files import CONFIG_FILE, PeftAdapter
from jaxinfer.checkpoint.transformers_layout import without_prefix
from jaxinfer.config.base import Settings
from jaxinfer.utils.errors import brief

_FIELD_BY_SUFFIX = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_B.bias": "bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "base_layer.weight": "base",
    "weight": "whole",
}
_TENSOR = re.compile(rf"(?:base_model\.model\.)?(.+?)\.({'|'.join(_FIELD_BY_SUFFIX)})")
# These say where the adapter came from, how it was trained, or what its tensors show anyway.
_WITHOUT_EFFECT = {
    "auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config",
    "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform",
    "lora_bias", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "revision",
    "runtime_config", "target_modules", "task_type",
}  # fmt: skip
# The other ways to initialize an adapter, such as PiSSA's, also change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class LoraModule:
    """It computes `(W + scale * B A) x`. An embedding is such a layer, with one-hot inputs."""

    a: np.ndarray | None = None  # [rank, inputs]
    b: np.ndarray | None = None  # [outputs, rank]
    scale: float = 1.0
    magnitude: np.ndarray | None = None  # DoRA gives each row of the sum this length.
    bias: np.ndarray | None = None  # B's, which the scale multiplies too.
    base: np.ndarray | None = None  # It overwrites W, and so also a weight that is tied to W.
    whole: np.ndarray | None = None  # From `modules_to_save`: it replaces this module alone.

    @property
    def rank(self) -> int:
        return 0 if self.a is None else len(self.a)


class _LoraConfig(Settings):
    """The defaults are PEFT's."""

    model_config = ConfigDict(extra="ignore")

    r: Annotated[int, Field(gt=0)] = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[re.Pattern[str], int] = Field(default={})
    alpha_pattern: dict[re.Pattern[str], float] = Field(default={})
    modules_to_save: list[str] = Field(default=[])

    @field_validator("rank_pattern", "alpha_pattern", mode="before")
    @classmethod
    def _match_the_end_of_a_path(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {rf"(.*\.)?({key})$": setting for key, setting in value.items()}

    def rank_of(self, path: str) -> int:
        return next((r for key, r in self.rank_pattern.items() if key.match(path)), self.r)

    def scale_of(self, path: str) -> float:
        alphas = (alpha for key, alpha in self.alpha_pattern.items() if key.match(path))
        rank = self.rank_of(path)
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_modules(adapter: PeftAdapter) -> dict[str, LoraModule]:
    """The keys are paths without a prefix, such as "layers.0.self_attn.q_proj"."""
    config = _parse_config(adapter.config)
    arrays_by_path: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for name, array in adapter.tensors.items():
        if name.endswith(".base_layer.bias") or not (match := _TENSOR.fullmatch(name)):
            raise ValueError(f"the tensor {name} is not supported")
        array = np.asarray(array, np.float32)
        if not array.size:
            raise ValueError(f"{name} is empty, as it is when a sharded model is saved ungathered")
        if not np.isfinite(array).all():
            raise ValueError(f"{name} holds NaN or infinite values")
        arrays_by_path[match[1]][_FIELD_BY_SUFFIX[match[2]]] = array
    if not arrays_by_path:
        raise ValueError("it has no tensors")
    return {
        without_prefix(path): _make_module(path, arrays, config)
        for path, arrays in arrays_by_path.items()
    }


def _parse_config(values: dict[str, Any]) -> _LoraConfig:
    values = {key: value for key, value in values.items() if value is not None}
    try:
        if (kind := values.pop("peft_type", None)) != "LORA":
            raise ValueError(f"peft_type is {brief(kind)}, and only LORA is supported")
        if (bias := values.pop("bias", "none")) != "none":
            raise ValueError(f"bias {brief(bias)} is not supported, only 'none'")
        if (method := values.pop("init_lora_weights", True)) not in _PLAIN_INITIALIZATIONS:
            raise ValueError(
                f"init_lora_weights {brief(method)} also changes the base model's weights; save a "
                "plain adapter, with path_initial_model_for_weight_conversion in save_pretrained"
            )
        for key in sorted(values.keys() - _LoraConfig.model_fields.keys() - _WITHOUT_EFFECT):
            if values[key]:
                raise ValueError(f"{key} is not supported; merge the adapter with PEFT")
        return _LoraConfig(**values)
    except ValueError as error:
        raise ValueError(f"{CONFIG_FILE}: {error}") from None


def _make_module(path: str, arrays: dict[str, np.ndarray], config: _LoraConfig) -> LoraModule:
    if "whole" in arrays and not path.endswith(tuple(config.modules_to_save)):
        arrays["base"] = arrays.pop("whole")  # PEFT's `save_embedding_layers` wrote it.
    if arrays.keys() <= {"base", "whole"}:
        return LoraModule(base=arrays.get("base"), whole=arrays.get("whole"))
    if "a" not in arrays or "b" not in arrays:
        raise ValueError(f"{path} lacks its lora_{'B' if 'a' in arrays else 'A'}")
    rank = config.rank_of(path)
    a, b = arrays["a"], arrays["b"]
    if (a.ndim, b.ndim) != (2, 2) or len(a) != rank or b.shape[1] != rank:
        raise ValueError(
            f"{path} has matrices of the shapes {list(a.shape)} and {list(b.shape)}, but "
            f"{CONFIG_FILE} gives it the rank {rank}"
        )
    if config.use_dora != ("magnitude" in arrays):
        has = "lacks" if config.use_dora else "has"
        raise ValueError(f"use_dora is {config.use_dora}, but {path} {has} a magnitude vector")
    for key in arrays.keys() & {"magnitude", "bias"}:
        if arrays[key].shape != (len(b),):
            raise ValueError(f"{path} has a {key} of the shape {list(arrays[key].shape)}")
    return LoraModule(scale=config.scale_of(path), **arrays)
