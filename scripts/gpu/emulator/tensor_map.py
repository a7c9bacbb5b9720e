"""TMA descriptors: the boxes of a tensor in global memory, and where they lie in shared memory."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from scripts.gpu.emulator.errors import KernelFault, Unsupported
from scripts.gpu.emulator.memory import Array, Memory, swizzle

CHUNK = 16  # bytes, the unit of bulk copies and of swizzles


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor.

    Axes are in NumPy's order, which is the reverse of an instruction's. Strides count elements.
    """

    address: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int

    def __post_init__(self) -> None:
        row_bytes = self.box[-1] * self.dtype.itemsize
        spans = [stride * self.dtype.itemsize for stride in self.strides[:-1]]
        if (
            len(self.box) > 5
            or max(self.box) > 256
            or self.strides[-1] != 1
            or any(size % CHUNK for size in (self.address, row_bytes, *spans))
            or CHUNK < self.swizzle_bytes < row_bytes
        ):
            raise KernelFault(f"the driver would refuse the TMA descriptor {self}")
        if row_bytes < self.swizzle_bytes:
            raise Unsupported(f"a box narrower than its swizzle: {self}")

    def shared_chunks(self, start: int) -> Array:
        """The shared-memory address of each of a box's chunks, in row-major order."""
        if start % 128:
            raise KernelFault(f"a tensor copy's shared address, {start}, is not a multiple of 128")
        size = math.prod(self.box) * self.dtype.itemsize
        return swizzle(np.arange(start, start + size, CHUNK), self.swizzle_bytes)

    def load(self, memory: Memory, corner: list[int]) -> Array:
        """Returns the box as chunks, with zeros where it hangs over the tensor's edge."""
        in_tensor, in_box = self.overlap(memory, corner)
        box = np.zeros(self.box, self.dtype)
        box[in_box] = in_tensor
        return box.view(np.uint8).reshape(-1, CHUNK)

    def overlap(self, memory: Memory, corner: list[int]) -> tuple[Array, tuple[slice, ...]]:
        """Returns a view of the tensor's elements under the box, and their place in the box.

        The hardware also lets a box miss the tensor altogether, but that is how a wrong page id
        shows, so here it is a fault.
        """
        if corner[-1] * self.dtype.itemsize % CHUNK:
            raise KernelFault(f"a misaligned tensor copy, at {corner}")
        in_tensor = []
        in_box = []
        for start, length, size in zip(corner, self.box, self.shape, strict=True):
            first = max(start, 0)
            end = min(start + length, size)
            if first >= end:
                raise KernelFault(
                    f"out of bounds: a box of {self.box} at {corner} in a tensor of {self.shape}"
                )
            in_tensor.append(slice(first, end))
            in_box.append(slice(first - start, end - start))
        return self._tensor(memory)[tuple(in_tensor)], tuple(in_box)

    def _tensor(self, memory: Memory) -> Array:
        region, first = memory.locate(self.address)
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        last = sum((size - 1) * stride for size, stride in zip(self.shape, strides, strict=True))
        end = first + last + self.dtype.itemsize
        region.require_inside(first, end)
        return as_strided(region.data[first:end].view(self.dtype), self.shape, strides)
