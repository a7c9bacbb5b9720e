"""A GPU's address space, with every access checked for bounds and alignment."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scripts.gpu.emulator.errors import KernelFault

Array = NDArray[Any]

POISON = 0xFF  # Bytes of it are a NaN in every float type, and -1 as an integer.

# Regions lie so far apart that no overrun of one reaches the next.
_REGION_BITS = 44
SHARED_WINDOW = 1 << _REGION_BITS
PARAMETERS = 2 << _REGION_BITS
SHARED_START = 1024  # The driver keeps the bytes before it.


def buffer_address(index: int) -> int:
    return (3 + index) << _REGION_BITS


def swizzle(addresses: Array, width: int) -> Array:
    """Permutes the 16-byte chunks in shared-memory rows of `width` bytes. 16 changes nothing."""
    return addresses ^ (((addresses >> 7) & (width // 16 - 1)) << 4)


class Region:
    """One allocation. Its offsets run from `start` to the end of its bytes."""

    def __init__(self, name: str, data: Array, *, writable: bool, start: int = 0) -> None:
        self.name = name
        self.data = data.reshape(-1).view(np.uint8)
        self.writable = writable
        self.start = start

    def read(self, offsets: Array, size: int) -> Array:
        """Returns `size` bytes from each offset, along a new last axis."""
        return self._rows(offsets, size).take(offsets // size, axis=0)

    def write(self, offsets: Array, values: Array) -> None:
        """Stores the bytes of each offset's values, which lie along the last axis."""
        self.require_writable()
        rows = np.ascontiguousarray(values).view(np.uint8)
        size = rows.shape[-1]
        self._rows(offsets, size)[offsets // size] = rows

    def require_writable(self) -> None:
        if not self.writable:
            raise KernelFault(f"a write to {self.name}, which is read-only")

    def require_inside(self, first: int, end: int) -> None:
        if first < self.start or end > len(self.data):
            raise KernelFault(
                f"out of bounds: bytes {first - self.start} to {end - self.start} of {self.name}, "
                f"which has {len(self.data) - self.start}"
            )

    def _rows(self, offsets: Array, size: int) -> Array:
        self.require_inside(int(offsets.min()), int(offsets.max()) + size)
        if (offsets & (size - 1)).any():
            raise KernelFault(f"a misaligned access of {size} bytes to {self.name}")
        return self.data[: len(self.data) // size * size].reshape(-1, size)


class Memory:
    """What one thread block can address: the launch's regions, and its own shared memory."""

    def __init__(self, buffers: list[Region], parameters: Array, shared_bytes: int) -> None:
        poisoned = np.full(SHARED_START + shared_bytes, POISON, np.uint8)
        self.shared = Region("shared memory", poisoned, writable=True, start=SHARED_START)
        self._regions = {buffer_address(index): region for index, region in enumerate(buffers)}
        self._regions[SHARED_WINDOW] = self.shared
        self._regions[PARAMETERS] = Region("the parameters", parameters, writable=False)

    def locate(self, address: int) -> tuple[Region, int]:
        """Returns the nearest region and the offset from it, which may be out of bounds."""
        base = _nearest_base(address)
        if base not in self._regions:
            raise KernelFault(f"out of bounds: the address {address:#x} is in no buffer")
        return self._regions[base], address - base

    def read(self, addresses: Array, size: int) -> Array:
        values = np.empty((len(addresses), size), np.uint8)
        for region, selected, offsets in self._by_region(addresses):
            values[selected] = region.read(offsets, size)
        return values

    def write(self, addresses: Array, values: Array) -> None:
        for region, selected, offsets in self._by_region(addresses):
            region.write(offsets, values[selected])

    def _by_region(self, addresses: Array) -> Iterator[tuple[Region, Array, Array]]:
        bases = _nearest_base(addresses)
        for base in set(bases.tolist()):
            selected = bases == base
            yield self.locate(base)[0], selected, addresses[selected] - base


def _nearest_base(addresses: Any) -> Any:
    return (addresses + (1 << (_REGION_BITS - 1))) >> _REGION_BITS << _REGION_BITS
