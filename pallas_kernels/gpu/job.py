"""What a thread block of an attention kernel is given to do, on any GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import indexed
from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.copies import await_copies, fence, start_copy, store_anywhere
from pallas_kernels.gpu.layouts import ROWS, Ref, by_lines
from pallas_kernels.gpu.tuning import Schedule
from pallas_kernels.options import AttentionOptions

KEYS, VALUES = 0, 1
Scratch = TypeVar("Scratch")


class Job(Protocol):
    """A tile of queries and a run of key blocks. It is made inside the kernel, from the refs.

    Each consumer takes 64 rows, from `first_row` on, and has `staging` in shared memory for them.
    """

    steps: Array  # key blocks to visit, at least one

    def has_rows(self, first_row: Array | int) -> Array | bool:
        """Whether a consumer has anything to compute."""

    def prefetch_queries(self, staging: Ref, barrier: Ref | None) -> None:
        """Starts any asynchronous copy that `load_queries` waits for."""

    def load_queries(self, first_row: Array | int, staging: Ref, barrier: Ref | None) -> None:
        """Returns once the queries are in `staging`."""

    def load(self, step: Array, half: int, stage: Ref, barrier: Ref | None) -> None:
        """Starts the copies of a block's keys or values."""

    def written(self, step: Array) -> tuple[Array, Array]:
        """The range of a block's slots that hold tokens. It may reach past the block."""

    def mask(self, step: Array, scores: Array, first_row: Array | int) -> Array: ...

    def store(
        self, first_row: Array | int, pieces: list[Array], log_sum: Array, staging: Ref
    ) -> None:
        """Takes the float32 output in pieces of columns, and the base-2 log of each softmax sum."""


# Calls its argument on each of the running team's jobs.
ForEachJob = Callable[[Callable[[Job], None]], None]


@dataclass
class Block(Generic[Scratch]):
    """What each form of the kernel runs a job with."""

    job: Job
    shared: Scratch
    schedule: Schedule
    options: AttentionOptions


class WholeTile:
    """The part of a job whose queries and output are [64, head_size] slices in global memory."""

    queries: Ref
    output: Ref

    def has_rows(self, first_row: Array | int) -> bool:
        return True

    def prefetch_queries(self, staging: Ref, barrier: Ref | None) -> None:
        start_copy(self.queries, staging, barrier)

    def load_queries(self, first_row: Array | int, staging: Ref, barrier: Ref | None) -> None:
        await_copies(barrier)

    def store(
        self, first_row: Array | int, pieces: list[Array], log_sum: Array, staging: Ref
    ) -> None:
        stage_output(pieces, staging)
        if current_gpu().has_wgmma:
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging, self.output)
            plgpu.wait_smem_to_gmem(0)
        else:
            store_anywhere(self.output, plgpu.load(staging, layout=by_lines(staging)))


def stage_output(pieces: list[Array], staging: Ref) -> None:
    """The output goes through shared memory, which makes the global stores whole lines."""
    width = pieces[0].shape[1]
    for number, piece in enumerate(pieces):
        staging[:, pl.ds(number * width, width)] = piece.astype(staging.dtype)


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
        slot = top + indexed.indices((ROWS, width), 0)
        for left in range(0, values.shape[1], width):
            piece = values.at[top : top + ROWS, left : left + width]
            found = piece[...]
            piece[...] = jnp.where((slot >= begin) & (slot < end), found, jnp.zeros_like(found))
    fence()
