"""What a thread block of an attention kernel is given to do, on any GPU."""

import math
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu.copies import fence, start_copy
from pallas_kernels.gpu.layouts import ROWS, Ref, iota
from pallas_kernels.gpu.tuning import Schedule
from pallas_kernels.options import AttentionOptions

KEYS, VALUES = 0, 1
Scratch = TypeVar("Scratch")


class Job(Protocol):
    """One team's work. It is made inside the kernel, from the refs in global memory."""

    steps: Array  # key blocks to visit; with 0, nothing is written
    queries: Ref  # [rows, head_size]: 64 rows for each consumer, or a lone one's multiple of 8
    output: Ref
    log_mass: Ref | None  # [64] takes the base-2 log of each row's softmax mass

    def load(self, step: Array, half: int, stage: Ref, barrier: Ref | None) -> None:
        """Starts the copies of a block's keys or values."""

    def written(self, step: Array) -> tuple[Array, Array]:
        """The range of a block's slots that hold tokens. It may reach past the block."""

    def mask(self, step: Array, scores: Array, first_row: Array | int) -> Array: ...


@dataclass
class Block(Generic[Scratch]):
    """What each form of the kernel runs a job with."""

    job: Job
    shared: Scratch
    schedule: Schedule
    options: AttentionOptions


def load_pages(
    pages: Ref,
    table: Ref,
    head: Array,
    first_key: Array,
    length: Array,
    half: int,
    stage: Ref,
    barrier: Ref | None,
) -> None:
    """Fills a stage from a sequence's page table. Past its end, the last page is repeated."""
    page_size, block_keys = pages.shape[3], stage.shape[0]
    size = min(page_size, block_keys)
    for offset in range(0, block_keys, size):
        key = first_key + offset
        page = table[lax.div(jnp.minimum(key, length - 1), page_size)]
        part = lax.rem(lax.div(key, size), page_size // size)
        source = pages.at[page, head, half, pl.ds(part * size, size)]
        start_copy(source, stage.at[pl.ds(offset, size)], barrier)


def clear_unwritten(values: Ref, begin: Array, end: Array) -> None:
    """Values outside the range may be NaN, which a zero weight keeps."""
    # A piece at a time, since registers are scarce beside the accumulators.
    width = math.gcd(64, values.shape[1])
    for top in range(0, values.shape[0], ROWS):
        slot = top + iota((ROWS, width), 0)
        for left in range(0, values.shape[1], width):
            piece = values.at[top : top + ROWS, left : left + width]
            found = piece[...]
            piece[...] = jnp.where((slot >= begin) & (slot < end), found, jnp.zeros_like(found))
    fence()
