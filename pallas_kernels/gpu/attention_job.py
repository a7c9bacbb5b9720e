"""The interface between the attention kernel and the operations that use it, on any GPU."""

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
from pallas_kernels.gpu.copies import await_copies, fence, start_copy, store_unoptimized
from pallas_kernels.gpu.layouts import ROWS, Ref, gmem_copy_layout
from pallas_kernels.gpu.tuning import Schedule
from pallas_kernels.options import AttentionOptions

KEYS = 0
VALUES = 1
Scratch = TypeVar("Scratch")
# A function that attends the steps from `begin` up to `end` with a fresh softmax. It returns the
# float32 output in pieces of columns, and each row's base-2 logsumexp.
AttendSteps = Callable[[Array | int, Array], tuple[list[Array], Array]]


class AttentionJob(Protocol):
    """One unit of attention work: a tile of queries, and the key blocks that it attends.

    A job is built inside the kernel, from the refs. It says where data is and what is masked, and a
    `ThreadBlock` does the arithmetic. Each consumer warpgroup takes 64 rows, from `first_row` on,
    and has a `staging` buffer in shared memory for them.
    """

    num_steps: Array  # key blocks to visit, at least one

    def has_rows(self, first_row: Array | int) -> Array | bool:
        """Whether a consumer has anything to compute."""

    def prefetch_queries(self, staging: Ref, barrier: Ref | None) -> None:
        """Start any asynchronous copy that `load_queries` waits for."""

    def load_queries(self, first_row: Array | int, staging: Ref, barrier: Ref | None) -> None:
        """Return once the queries are in `staging`."""

    def load_kv(self, step: Array, k_or_v: int, stage: Ref, barrier: Ref | None) -> None:
        """Start copying a block's keys or values into `stage`."""

    def written_range(self, step: Array) -> tuple[Array, Array]:
        """Return the range of a block's slots that hold tokens. It may reach past the block."""

    def mask(self, step: Array, scores: Array, first_row: Array | int) -> Array:
        """Return a block's scores, with `MASKED_SCORE` for the keys that a row does not see."""

    def attend_and_store(self, attend: AttendSteps, first_row: Array | int, staging: Ref) -> None:
        """Call `attend` on ranges that cover the steps in order, and store the result."""


# A function that calls its argument on each job of the running team.
ForEachJob = Callable[[Callable[[AttentionJob], None]], None]


@dataclass
class ThreadBlock(Generic[Scratch]):
    """The base of `WgmmaBlock` and `MmaBlock`, which run a job on their kind of tensor core."""

    job: AttentionJob
    shared: Scratch
    schedule: Schedule
    options: AttentionOptions


class ContiguousTileIO:
    """A mixin for jobs whose queries and output are [64, head_size] slices in global memory."""

    queries: Ref
    output: Ref
    num_steps: Array

    def has_rows(self, first_row: Array | int) -> bool:
        return True

    def prefetch_queries(self, staging: Ref, barrier: Ref | None) -> None:
        start_copy(self.queries, staging, barrier)

    def load_queries(self, first_row: Array | int, staging: Ref, barrier: Ref | None) -> None:
        await_copies(barrier)

    def attend_and_store(self, attend: AttendSteps, first_row: Array | int, staging: Ref) -> None:
        pieces, _ = attend(0, self.num_steps)
        stage_output(pieces, staging)
        if current_gpu().has_wgmma:
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging, self.output)
            plgpu.wait_smem_to_gmem(0)
        else:
            store_unoptimized(self.output, plgpu.load(staging, layout=gmem_copy_layout(staging)))


def stage_output(pieces: list[Array], staging: Ref) -> None:
    """Write the output to shared memory, from where it can be stored in whole cache lines."""
    width = pieces[0].shape[1]
    for i, piece in enumerate(pieces):
        staging[:, pl.ds(i * width, width)] = piece.astype(staging.dtype)


def load_pages(
    pages: Ref,
    page_table: Ref,
    kv_head: Array,
    first_key: Array,
    length: Array,
    k_or_v: int,
    stage: Ref,
    barrier: Ref | None,
) -> None:
    """Start copying a block of paged keys or values. Past `length`, the last page is repeated."""
    page_size = pages.shape[3]
    block_keys = stage.shape[0]
    copy_size = min(page_size, block_keys)
    for offset in range(0, block_keys, copy_size):
        key = first_key + offset
        page = page_table[lax.div(jnp.minimum(key, length - 1), page_size)]
        part = lax.rem(lax.div(key, copy_size), page_size // copy_size)
        source = pages.at[page, kv_head, k_or_v, pl.ds(part * copy_size, copy_size)]
        start_copy(source, stage.at[pl.ds(offset, copy_size)], barrier)


def zero_unwritten_values(values: Ref, begin: Array, end: Array) -> None:
    """Zero the values outside [begin, end). They may be NaN, and 0 * NaN is NaN."""
    # This takes a piece at a time, since the accumulators leave few registers free.
    width = math.gcd(64, values.shape[1])
    for first_row in range(0, values.shape[0], ROWS):
        slot = first_row + indexed.indices((ROWS, width), 0)
        for first_column in range(0, values.shape[1], width):
            piece = values.at[first_row : first_row + ROWS, first_column : first_column + width]
            loaded = piece[...]
            piece[...] = jnp.where((slot >= begin) & (slot < end), loaded, jnp.zeros_like(loaded))
    fence()
