"""Tile sizes and thresholds, with one row for each GPU architecture.

NOT YET MEASURED: every row comes from data sheets and from the compiler's register counts.
`python scripts/gpu_check.py tiles` times variants of a card's row, and prints the best to paste.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from jax import Array, lax

from pallas_kernels.gpu.architecture import ROWS, current_gpu


class Schedule(NamedTuple):
    """The shape of an attention kernel's thread block."""

    consumers: int  # warpgroups that compute, each on 64 rows of the tile and the same keys
    block_keys: int  # keys that are loaded and attended at a time
    stages: int  # buffers for keys and for values: at least two in `WgmmaBlock`, and one for mma
    producer: bool = False  # whether an extra warpgroup loads the keys and values
    # A team is a set of consumers and their producer, which run one job. A thread block can hold
    # several teams. Two thread blocks with producers cannot share a multiprocessor instead, since
    # the assembler gives each all of the registers.
    teams: int = 1
    # A warpgroup has registers for 256 columns of output, so wider values are cut into parts, each
    # of which repeats Q @ K. A part goes to each consumer, or with only one, to a job of its own.
    value_parts: int = 1

    @property
    def consumers_share_rows(self) -> bool:
        return self.consumers > 1 and self.value_parts > 1

    @property
    def tile_rows(self) -> int:
        return ROWS if self.consumers_share_rows else ROWS * self.consumers

    @property
    def jobs_per_head(self) -> int:
        return 1 if self.consumers_share_rows else self.value_parts

    def first_row(self, consumer: Array | int) -> Array | int:
        return 0 if self.consumers_share_rows else consumer * ROWS

    def head_and_part(self, job: Array) -> tuple[Array, Array | int]:
        """Split a job's index into that of its head, and the running warpgroup's value part."""
        if self.consumers_share_rows:
            return job, lax.axis_index("warpgroup")
        if self.value_parts == 1:
            return job, 0
        return lax.div(job, self.value_parts), lax.rem(job, self.value_parts)

    @property
    def team(self) -> Array | int:
        """The index of the running warpgroup's team."""
        return 0 if self.teams == 1 else lax.rem(lax.axis_index("warpgroup"), self.teams)


# A wide head's accumulator leaves `mma` registers for the scores and operands of only 32 keys.
_WIDE_MMA = Schedule(consumers=1, block_keys=32, stages=1)


class WideSchedules(NamedTuple):
    """The schedules for heads of more than 128. Prefill and decode take the same blocks of keys."""

    prefill: Schedule = _WIDE_MMA  # These three are for heads of 256.
    decode: Schedule = _WIDE_MMA
    sparse: Schedule = _WIDE_MMA
    head_512: Schedule = _WIDE_MMA._replace(value_parts=2)
    latent: Schedule = _WIDE_MMA._replace(value_parts=2)
    blocks: int = 2  # thread blocks for each multiprocessor


class Tuning(NamedTuple):
    """The tile sizes and thresholds of one GPU architecture."""

    prefill: Schedule
    decode: Schedule
    sparse: Schedule  # `block_keys` must divide the sparse index's block size, 64
    wide: WideSchedules = WideSchedules()
    # Thread blocks that dense attention launches for each multiprocessor: as many as fit it.
    prefill_blocks: int = 2
    decode_blocks: int = 2
    # A shorter split would spend more on its set-up and partial result than on its keys.
    min_split_keys: int = 256
    max_splits: int = 128  # of one tile
    setup_keys: int = 128  # starting and ending a work item takes as long as this many keys

    # Batch-invariant attention splits only between segments, whose length doubles at each of these
    # positions. Short ones spread a decode further, and long ones interrupt a prefill less often.
    segment_keys: int = 1024
    segment_doublings: tuple[int, ...] = (1 << 14, 1 << 16, 1 << 17, 1 << 18, 1 << 19)
    # The room for its partial results, over all KV heads. A tile that finds none is not split.
    max_partial_rows: int = 160 * 1024

    # The work in one loop iteration of XLA attention. An item is one sequence's block of keys.
    xla_decode_items: int = 128
    xla_decode_keys: int = 256
    xla_prefill_queries: int = 512
    xla_prefill_keys: int = 2048
    xla_sparse_tiles: int = 512
    xla_sparse_blocks: int = 16

    matmul_tile_rows: int = 64  # `mma` takes the activations through registers too
    matmul_packed_tile_rows: int = 64  # scaling takes a second set of sums
    matmul_stages: int = 4  # twice as many if there are few thread blocks
    # The stages may take this much shared memory: half of an A100's, and less than an Ada's.
    matmul_shared_kib: int = 80
    matmul_min_split_steps: int = 4  # enough to pay for filling a split's pipeline


# K and V take turns to be loaded while the other is multiplied, so each needs one stage.
_MMA = Schedule(consumers=1, block_keys=64, stages=1)

# The key is the major compute capability.
TUNINGS = {
    7: Tuning(prefill=_MMA, decode=_MMA, sparse=_MMA),  # Volta and Turing read only `xla_*`
    8: Tuning(prefill=_MMA, decode=_MMA, sparse=_MMA),  # Ampere and Ada
    9: Tuning(  # Hopper
        prefill=Schedule(consumers=2, block_keys=128, stages=2, producer=True),
        decode=Schedule(consumers=1, block_keys=64, stages=2),
        sparse=Schedule(consumers=1, block_keys=64, stages=2, producer=True, teams=2),
        wide=WideSchedules(
            prefill=Schedule(consumers=2, block_keys=64, stages=2, producer=True),
            decode=Schedule(consumers=1, block_keys=64, stages=2),
            sparse=Schedule(consumers=1, block_keys=64, stages=1),  # Two fit a multiprocessor.
            # Shared memory holds three tiles of these: the queries and two stages in all.
            head_512=Schedule(consumers=2, block_keys=64, stages=1, producer=True, value_parts=2),
            latent=Schedule(consumers=2, block_keys=64, stages=2, producer=True, value_parts=2),
            blocks=1,
        ),
        prefill_blocks=1,
        matmul_tile_rows=128,
        matmul_packed_tile_rows=96,
        matmul_shared_kib=112,
    ),
    10: Tuning(prefill=_MMA, decode=_MMA, sparse=_MMA),  # Blackwell
    # GeForce Blackwell has 99 KiB for two thread blocks, and spills registers with 64 rows of FP8.
    12: Tuning(
        prefill=_MMA, decode=_MMA, sparse=_MMA, matmul_packed_tile_rows=48, matmul_shared_kib=48
    ),
}

_override: contextvars.ContextVar[Tuning | None] = contextvars.ContextVar("tuning", default=None)


def current_tuning() -> Tuning:
    """Return the row of the GPU that is being traced for, or Ampere's if it has none."""
    return _override.get() or TUNINGS.get(current_gpu().generation, TUNINGS[8])


@contextlib.contextmanager
def tuned(tuning: Tuning) -> Iterator[None]:
    """Operations that are traced in this block read this row instead of the table's."""
    token = _override.set(tuning)
    try:
        yield
    finally:
        _override.reset(token)
