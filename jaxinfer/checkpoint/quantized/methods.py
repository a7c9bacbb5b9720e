"""What a quantization method tells the loader. Each method's settings are a subclass.

The subclasses have the field names that their libraries write. Their validation refuses whatever
is not implemented, so that no checkpoint is read wrongly.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from jaxinfer.checkpoint.quantized.fields import Section
from jaxinfer.checkpoint.sources import StoredTensor
from pallas_kernels import Coding

# "gptq" and "autogptq" are GPTQ's version 1, as GPTQModel and AutoGPTQ write its zero points.
# "int-quantized" has a signed byte for each weight.
Layout = Literal[
    "gptq", "autogptq", "gptq_v2", "awq", "pack-quantized", "int-quantized", "float8", "mxfp4"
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


class Quantization(Section):
    """A checkpoint's `quantization_config`. Each method is a subclass."""

    quant_method: str

    def scheme(self, module: str) -> Scheme | None:
        """Returns how a module is stored, or None if the settings leave it unquantized."""
        raise NotImplementedError

    def by_module(self, tensors: Iterable[StoredTensor]) -> Iterable[StoredTensor]:
        """Gives each module tensors of its own, where the format stacks those of several."""
        return tensors

    def is_called(self, name: str) -> bool:
        """Whether `quantization=name` is a right name for this checkpoint."""
        return name == self.quant_method

    @property
    def quantizes_activations(self) -> bool:
        return False

    @property
    def kv_cache_format(self) -> Any:
        """The settings' own description of a quantized KV cache, if they ask for one."""
        return None

    @property
    def left_unquantized(self) -> tuple[str, ...]:
        """What the settings ask to quantize besides the weights, and jaxinfer does not."""
        asked = {"activations": self.quantizes_activations, "kv_cache": self.kv_cache_format}
        return tuple(name for name, is_asked in asked.items() if is_asked)


def float8_scheme(tile: tuple[int, int] | None) -> Scheme:
    """Without a tile, a scale covers one output or the whole tensor, as its shape shows."""
    block_outputs, group_size = tile or (1, None)
    return Scheme("float8", "float8", group_size, block_outputs=block_outputs)
