"""gpt-oss's own format: MXFP4 experts, stacked in a tensor of blocks and one of scales."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from jaxinfer.checkpoint.quantized.methods import Quantization, Scheme
from jaxinfer.checkpoint.quantized.unstack import Unstacker
from jaxinfer.checkpoint.sources import StoredTensor

GROUP_SIZE = 32
_STACK = re.compile(r"(.*\.experts)\.(\w+)_(blocks|scales)")
_SUFFIXES = {"blocks": "weight_packed", "scales": "weight_scale"}


class Mxfp4(Quantization):
    """Only experts are ever quantized, so the list of other modules says nothing new."""

    modules_to_not_convert: Any = None
    dequantize: bool = False  # It tells transformers how to run the model.

    def scheme(self, module: str) -> Scheme | None:
        return Scheme("mxfp4", "mxfp4", GROUP_SIZE) if ".experts." in module else None

    def by_module(self, tensors: Iterable[StoredTensor]) -> Iterator[StoredTensor]:
        """One expert's blocks and scales are exactly what compressed-tensors stores."""
        unstacker = Unstacker()
        for tensor in tensors:
            match = _STACK.fullmatch(tensor.name)
            if not match or len(tensor.shape) < 3:
                yield tensor
                continue
            experts, module, kind = match.groups()
            yield from unstacker.split(tensor, f"{experts}.{{expert}}.{module}.{_SUFFIXES[kind]}")
