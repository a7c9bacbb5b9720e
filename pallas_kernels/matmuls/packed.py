"""The packed layout in which a device holds quantized weights, whatever the checkpoint's."""

from dataclasses import dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.options import Backend

Coding = Literal["int4", "int8", "float8", "mxfp4"]

BITS: dict[Coding, int] = {"int4": 4, "int8": 8, "float8": 8, "mxfp4": 4}
# The codes of these are floats, E4M3 and E2M1. They have no zero points.
FLOAT_CODINGS: dict[Coding, str] = {"float8": "float8_e4m3fn", "mxfp4": "float4_e2m1fn"}
# The kernel's matrices have a multiple of this many inputs and outputs.
SIZE_MULTIPLE = 64
MAX_GROUP_SIZE = 128
# The codes in one word belong to inputs that lie this far apart. One shift and mask of this many
# words then gives consecutive inputs, already in the registers where a tensor core wants them.
RUN = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedMatrices:
    """A stack of quantized [inputs, outputs] matrices. A weight is `(code - zero) * scale`.

    A group of consecutive inputs shares a scale and a zero. Its size is a power of two, and at most
    `MAX_GROUP_SIZE`.
    """

    words: Array  # uint16 [stack, inputs * bits / 16, outputs]
    scales: Array  # [stack, groups, outputs]
    zeros: Array | None  # like the scales; if None, `middle_code`
    coding: Coding = field(metadata={"static": True})

    @property
    def bits(self) -> int:
        return BITS[self.coding]

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of the same matrices unpacked."""
        stack, rows, outputs = self.words.shape
        return stack, rows * 16 // self.bits, outputs

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]


# A stack of [inputs, outputs] matrices, quantized or not.
Matrices = PackedMatrices | Array


def kernel_takes(matrices: Matrices, backend: Backend) -> bool:
    """Whether these matrices go to the kernel. All others are multiplied by XLA."""
    if backend == "xla":
        return False
    if isinstance(matrices, PackedMatrices):
        return matrices.group_size >= RUN
    return all(size % SIZE_MULTIPLE == 0 for size in matrices.shape[1:])


def middle_code(coding: Coding) -> int:
    """Return the code of zero in symmetric quantization."""
    return 0 if coding in FLOAT_CODINGS else 1 << (BITS[coding] - 1)


def pack_codes(codes: Array, bits: int) -> Array:
    """Pack unsigned [inputs, outputs] codes into uint16 words, [inputs * bits / 16, outputs].

    Both sizes must be multiples of `SIZE_MULTIPLE`.
    """
    runs = codes.astype(jnp.uint16).reshape(-1, 16 // bits, RUN, codes.shape[1])
    words = sum(runs[:, i] << (bits * i) for i in range(16 // bits))
    return jnp.reshape(words, (-1, codes.shape[1]))


def unpack_codes(words: Array, bits: int) -> Array:
    """Undo `pack_codes`."""
    runs = words.reshape(-1, RUN, words.shape[1])
    fields = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 16, bits)]
    return jnp.stack(fields, axis=1).reshape(-1, words.shape[1])


def code_values(codes: Array, coding: Coding) -> Array:
    """Return the float32 that each code stands for, before its zero point and its scale."""
    if coding in FLOAT_CODINGS:
        unsigned = codes.astype(f"uint{BITS[coding]}")
        codes = jax.lax.bitcast_convert_type(unsigned, FLOAT_CODINGS[coding])
    return codes.astype(jnp.float32)
