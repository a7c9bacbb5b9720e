"""The interface between the attention kernel and the operations that use it, on any GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.copies import await_copies, start_copy, store_unoptimized
from pallas_kernels.gpu.layouts import Ref, gmem_copy_layout
from pallas_kernels.gpu.sinks import apply_sinks
from pallas_kernels.gpu.tuning import Schedule
from pallas_kernels.options import AttentionOptions
from pallas_kernels.paged_attention.pages import VALUES, plane_of

Scratch = TypeVar("Scratch")
# A function that attends the steps from `begin` up to `end` with a fresh softmax. It returns the
# float32 output in pieces of columns, and each row's base-2 logsumexp.
AttendSteps = Callable[[Array | int, Array], tuple[list[Array], Array]]


class AttentionJob(Protocol):
    """One unit of attention work: a tile of queries, and the key blocks that it attends.

    A job is built inside the kernel, from the refs. It says where data is and what is masked, and a
    `ThreadBlock` does the arithmetic. Each consumer warpgroup takes 64 rows, from `first_row` on,
    and has a `staging` buffer in shared memory for them. If the schedule cuts the values into
    parts, the job that a warpgroup builds stores only that warpgroup's columns.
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
    is_fp8: bool  # Whether a stage arrives as pairs of FP8 codes.


class ContiguousTileIO:
    """A mixin for jobs whose queries and output are slices of 64 rows in global memory."""

    queries: Ref
    output: Ref  # the columns from `first_column` on
    first_column: Array | int
    sink: Array | None  # of all the rows
    num_steps: Array

    def has_rows(self, first_row: Array | int) -> bool:
        return True

    def prefetch_queries(self, staging: Ref, barrier: Ref | None) -> None:
        start_copy(self.queries, staging, barrier)

    def load_queries(self, first_row: Array | int, staging: Ref, barrier: Ref | None) -> None:
        await_copies(barrier)

    def attend_and_store(self, attend: AttendSteps, first_row: Array | int, staging: Ref) -> None:
        pieces, lse = attend(0, self.num_steps)
        if self.sink is not None:
            pieces = apply_sinks(pieces, lse, jnp.broadcast_to(self.sink, lse.shape))
        staged = stage_output(pieces, staging, self.first_column)
        # TMA cannot read a part of a buffer's columns.
        if current_gpu().has_wgmma and staged.shape == staging.shape:
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staged, self.output)
            plgpu.wait_smem_to_gmem(0)
        else:
            store_unoptimized(self.output, plgpu.load(staged, layout=gmem_copy_layout(staged)))


def stage_output(pieces: list[Array], staging: Ref, first_column: Array | int) -> Ref:
    """Write the output to shared memory, from where it can be stored in whole cache lines.

    Return the columns of `staging` that hold it.
    """
    width = pieces[0].shape[1]
    staging = staging.at[:, pl.ds(first_column, width * len(pieces))]
    for i, piece in enumerate(pieces):
        staging[:, pl.ds(i * width, width)] = piece.astype(staging.dtype)
    return staging


def load_pages(
    pages: Ref,
    page_table: Ref,
    kv_head: Array,
    first_key: Array,
    length: Array,
    k_or_v: int,
    stage: Ref,
    barrier: Ref | None,
    first_value_column: Array | int = 0,
) -> None:
    """Start copying a block of paged keys or values. Past `length`, the last page is repeated."""
    columns = stage_columns(k_or_v, stage, pages.shape[4], first_value_column)
    plane = plane_of(k_or_v, pages.shape[2])
    page_size = pages.shape[3]
    block_keys = stage.shape[0]
    copy_size = min(page_size, block_keys)
    for offset in range(0, block_keys, copy_size):
        key = first_key + offset
        page = page_table[lax.div(jnp.minimum(key, length - 1), page_size)]
        part = lax.rem(lax.div(key, copy_size), page_size // copy_size)
        source = pages.at[page, kv_head, plane, pl.ds(part * copy_size, copy_size), columns]
        start_copy(source, stage.at[pl.ds(offset, copy_size)], barrier)


def stage_columns(k_or_v: int, stage: Ref, head_size: int, first_value_column: Array | int) -> Any:
    """Return the columns of a head that go into a stage, which may hold a part of the values."""
    is_part = k_or_v == VALUES and stage.shape[1] < head_size
    return pl.ds(first_value_column if is_part else 0, stage.shape[1])
