"""The scales with which a quantized checkpoint was calibrated for an FP8 cache."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxinfer.checkpoint.sources import StoredTensor
from jaxinfer.checkpoint.transformers_layout import index_by_name
from jaxinfer.model.cache import Fp8Scales
from jaxinfer.model.family import Family
from jaxinfer.model.spec import ModelSpec

# The groups are the layer, and "k", "v" or "kv".
_SCALE = re.compile(r"layers\.(\d+)\.self_attn\.(?:\w+_proj\.)?(k|v|kv)_scale")


def is_for_fp8(kv_cache_format: Any) -> bool:
    """The libraries write a mapping or a name. The oldest, which write none, knew only FP8."""
    if isinstance(kv_cache_format, dict):
        is_float = kv_cache_format.get("type", "float") == "float"
        return is_float and kv_cache_format.get("num_bits", 8) == 8
    return str(kv_cache_format or "fp8").lower() in ("fp8", "static")


def with_stored_scales(
    spec: ModelSpec, tensors: Iterable[StoredTensor], family: Family
) -> ModelSpec:
    """An FP8 cache takes the scales that the checkpoint was calibrated with, where it has any."""
    options = list(spec.cache_options)
    for name, tensor in index_by_name(tensors, spec, family).items():
        if not (match := _SCALE.fullmatch(name)):
            continue
        values = np.unique(np.asarray(tensor.read(), np.float32))
        if len(values) != 1:
            raise ValueError(
                f"kv_cache_dtype='fp8' takes one scale for a layer's keys and one for its values, "
                f"and {tensor.name} has {len(values)}"
            )
        scale = float(values[0])
        if not 0 < scale < math.inf:
            raise ValueError(f"{tensor.name} is {scale}, which cannot scale an FP8 cache")
        layer = int(match[1])
        changes = {kind: scale for kind in Fp8Scales._fields if kind[0] in match[2]}
        scales = (options[layer].fp8 or Fp8Scales())._replace(**changes)
        options[layer] = replace(options[layer], fp8=scales)
    return replace(spec, cache_options=tuple(options))
