"""The packed layout in which a device holds quantized weights, whatever the checkpoint's."""

from dataclasses import dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

Coding = Literal["int4", "int8", "float8"]

BITS: dict[Coding, int] = {"int4": 4, "int8": 8, "float8": 8}
INPUT_MULTIPLE = 128
OUTPUT_MULTIPLE = 64
# The codes in one word belong to inputs that lie this far apart. One shift and mask of this many
# words then gives consecutive inputs, already in the registers where a wgmma wants them.
RUN = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedMatrices:
    """A stack of quantized [inputs, outputs] matrices. A weight is `(code - zero) * scale`.

    A group of consecutive inputs shares a scale and a zero. Its size is a power of two, and at most
    `INPUT_MULTIPLE`.
    """

    words: Array  # uint16 [stack, inputs * bits / 16, outputs]
    scales: Array  # [stack, groups, outputs]
    zeros: Array | None  # like the scales; if None, the middle code, or 0 for float8
    coding: Coding = field(metadata={"static": True})

    @property
    def bits(self) -> int:
        return BITS[self.coding]

    @property
    def inputs(self) -> int:
        return self.words.shape[1] * 16 // self.bits

    @property
    def outputs(self) -> int:
        return self.words.shape[2]

    @property
    def group_size(self) -> int:
        return self.inputs // self.scales.shape[1]


def middle_code(coding: Coding) -> int:
    """Return the zero point of symmetric quantization."""
    return 0 if coding == "float8" else 1 << (BITS[coding] - 1)


def pack_codes(codes: Array, bits: int) -> Array:
    """Pack unsigned [inputs, outputs] codes into uint16 words, [inputs * bits / 16, outputs].

    The sizes must be multiples of `INPUT_MULTIPLE` and `OUTPUT_MULTIPLE`.
    """
    runs = codes.astype(jnp.uint16).reshape(-1, 16 // bits, RUN, codes.shape[1])
    words = sum(runs[:, i] << (bits * i) for i in range(16 // bits))
    return jnp.reshape(words, (-1, codes.shape[1]))


def unpack_codes(words: Array, bits: int) -> Array:
    """Undo `pack_codes`."""
    runs = words.reshape(-1, RUN, words.shape[1])
    fields = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 16, bits)]
    return jnp.stack(fields, axis=1).reshape(-1, words.shape[1])
