"""Reads a launch from Mosaic's host code, by running that straight-line LLVM IR.

The host code builds the TMA descriptors, orders the kernel's parameters and gives the grid.
"""

import math
import re
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from scripts.gpu.emulator.errors import Unsupported
from scripts.gpu.emulator.memory import Array, buffer_address
from scripts.gpu.emulator.ptx import split_commas
from scripts.gpu.emulator.tensor_map import TensorMap

PARAMETER_SPACING = 1 << 16

# Mosaic's codes for a descriptor's element type.
_TMA_DTYPES: dict[int, Any] = {
    1: np.uint8,
    2: np.uint16,
    3: np.uint32,
    4: np.uint64,
    5: np.float16,
    6: np.float32,
    7: ml_dtypes.bfloat16,
    9: np.int32,
    10: np.int64,
}
_BUFFER_TABLE = 1 << 60
_ALLOCATION_SPACING = 1 << 20


class LaunchConfig(NamedTuple):
    """What the host code passes to a kernel launch."""

    grid: tuple[int, ...]
    threads: int
    shared_bytes: int
    parameters: Array  # uint64 words; each parameter starts at a multiple of PARAMETER_SPACING
    tensor_maps: dict[int, TensorMap]  # by the first word of the descriptor


def read_launch(listing: str, num_buffers: int, parameter_bytes: list[int]) -> LaunchConfig:
    """Run a listing's host function. The buffers are the call's operands, then its results."""
    function = re.search(r"^define \w+ @\w*mosaic_gpu\((.*?)\) \{\n(.*?)^\}", listing, re.M | re.S)
    if not function:
        raise Unsupported("a listing without Mosaic's host function")
    host = _Host(split_commas(function[1]), num_buffers, parameter_bytes)
    for line in function[2].splitlines():
        host.execute(line.strip())
    if len(host.launches) != 1:
        raise Unsupported(f"host code with {len(host.launches)} launches")
    return host.launches[0]


class _Host:
    """An interpreter for the few LLVM instructions in Mosaic's host function."""

    def __init__(self, arguments: list[str], num_buffers: int, parameter_bytes: list[int]) -> None:
        *handles, table = (argument.split()[-1] for argument in arguments)
        self.values: dict[str, Any] = dict.fromkeys(handles, 0) | {table: _BUFFER_TABLE}
        self.memory = {_BUFFER_TABLE + 8 * i: buffer_address(i) for i in range(num_buffers)}
        self.last_allocation = _BUFFER_TABLE
        self.parameter_bytes = parameter_bytes
        self.tensor_maps: dict[int, TensorMap] = {}
        self.launches: list[LaunchConfig] = []

    def execute(self, line: str) -> None:
        plain = re.sub(r", align \d+|, !.*|\b(?:inbounds|nuw|nsw) ", "", line)
        name, opcode, rest = re.findall(r"(?:(%\S+) = )?(\w+) ?(.*)", plain)[0]
        self.values[name] = self._evaluate(opcode, rest)

    def _evaluate(self, opcode: str, rest: str) -> Any:
        match opcode, split_commas(rest):
            case "alloca", _:
                self.last_allocation += _ALLOCATION_SPACING
                return self.last_allocation
            case "getelementptr", [element, pointer, *indices]:
                return self._value(pointer) + _offset(element, list(map(self._value, indices)))
            case "load", [element, pointer] if element.startswith("["):
                return self._words(self._value(pointer), _size(element) // 8)
            case "load", [_, pointer]:
                return self.memory[self._value(pointer)]
            case "store", [value, pointer]:
                stored = self._value(value)
                for index, word in enumerate(stored if isinstance(stored, list) else [stored]):
                    self.memory[self._value(pointer) + 8 * index] = word
            case "insertvalue", [aggregate, value, *indices]:
                return self._value(aggregate) | {tuple(indices): self._value(value)}
            case "extractvalue", [aggregate, *indices]:
                return self._value(aggregate).get(tuple(indices))
            case "add", [left, right]:
                return self._value(left) + self._value(right)
            case "mul", [left, right]:
                return self._value(left) * self._value(right)
            case (("ptrtoint" | "inttoptr"), [cast]):
                return self._value(cast.partition(" to ")[0])
            case "call", [call]:
                function, arguments = re.findall(r"@(\w+)\((.*)\)", call)[0]
                self._call(function, list(map(self._value, split_commas(arguments))))
            case "ret", _:
                pass
            case _:
                raise Unsupported(f"the host instruction `{opcode} {rest}`")
        return None

    def _value(self, typed: str) -> Any:
        text = typed.split()[-1]
        if text.startswith("%"):
            return self.values[text]
        if text in ("undef", "poison"):
            return {}
        return 0 if text == "null" else int(text)

    def _words(self, address: int, count: int) -> list[int]:
        return [self.memory.get(address + 8 * index, 0) for index in range(count)]

    def _call(self, function: str, arguments: list[int]) -> None:
        if function == "mosaic_gpu_init_tma_desc":
            self._describe_tensor(*arguments)
        elif function == "mosaic_gpu_build_kernel_spec":
            self._launch(arguments[1:11], pointers=arguments[-2])
        elif function == "mosaic_gpu_launch_kernel":  # before JAX 0.12
            self._launch(arguments[1:11], pointers=arguments[-1])
        else:
            raise Unsupported(f"the host function {function}")

    def _describe_tensor(self, descriptor: int, *fields: int) -> None:
        address, dtype, rank, shape, strides, swizzle_bytes, box = fields
        if dtype not in _TMA_DTYPES:
            raise Unsupported(f"the TMA element type {dtype}")
        self.memory[descriptor] = descriptor
        self.tensor_maps[descriptor] = TensorMap(
            address=address,
            dtype=np.dtype(_TMA_DTYPES[dtype]),
            shape=tuple(self._words(shape, rank)),
            strides=tuple(self._words(strides, rank)),
            box=tuple(self._words(box, rank)),
            swizzle_bytes=swizzle_bytes,
        )

    def _launch(self, sizes: list[int], pointers: int) -> None:
        grid = tuple(sizes[0:3])
        cluster = sizes[3:6]
        block = sizes[6:9]
        if math.prod(cluster) > 1:
            raise Unsupported(f"clusters of {cluster} blocks")
        if block[0] % 128 or block[1:] != [1, 1]:
            raise Unsupported(f"blocks of {block} threads, which are not a row of warpgroups")
        count = len(self.parameter_bytes)
        parameters = np.zeros((count, PARAMETER_SPACING // 8), np.uint64)
        for index, pointer in enumerate(self._words(pointers, count)):
            words = self._words(pointer, self.parameter_bytes[index] // 8)
            parameters[index, : len(words)] = words
        self.launches.append(LaunchConfig(grid, block[0], sizes[9], parameters, self.tensor_maps))


def _offset(element: str, indices: list[int]) -> int:
    offset = indices[0] * _size(element)
    for index in indices[1:]:
        members = _members(element)
        offset += sum(map(_size, members[:index]))
        element = members[index]
    return offset


def _members(aggregate: str) -> list[str]:
    if aggregate.startswith("{"):
        return split_commas(aggregate[1:-1])
    count, _, element = aggregate[1:-1].partition(" x ")
    return [element] * int(count)


def _size(element: str) -> int:
    """Mosaic's structures hold only multiples of eight bytes, so they have no padding."""
    if element[0] in "{[":
        return sum(map(_size, _members(element)))
    if element == "ptr":
        return 8
    return int(re.findall(r"\d+", element)[0]) // 8
