"""Presents a tensor that stacks a layer's experts as one matrix for each."""

import functools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from jaxinfer.checkpoint.sources import StoredTensor


class Unstacker:
    def __init__(self) -> None:
        # Experts are read in turn, each with its codes and its scales, so two stacks are kept.
        self._read_stack = functools.lru_cache(maxsize=2)(lambda stack: stack.read())

    def split(self, stack: StoredTensor, name: str) -> Iterator[StoredTensor]:
        """`name` has "{expert}" in place of the number. Axes after the rows are flattened."""
        num_experts, num_rows, *rest = stack.shape
        shape = num_rows, math.prod(rest)
        for expert in range(num_experts):
            read = partial(self._read, stack, expert, shape)
            yield StoredTensor(name.format(expert=expert), shape, stack.dtype, read)

    def _read(self, stack: StoredTensor, expert: int, shape: tuple[int, int]) -> np.ndarray:
        return self._read_stack(stack)[expert].reshape(shape)
