"""A thread block of attention on Ampere, Ada and Blackwell, whose products wait for `mma`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.copies import await_copies, barrier_at, copy_barriers, fence
from pallas_kernels.gpu.job import KEYS, VALUES, Block, ForEachJob, clear_unwritten
from pallas_kernels.gpu.layouts import PIECE, ROWS, Ref, per_row, swizzled, zeros
from pallas_kernels.gpu.mma import mma
from pallas_kernels.gpu.softmax import Softmax, capped, empty_softmax, weigh
from pallas_kernels.gpu.tuning import Schedule
from pallas_kernels.options import AttentionOptions


class Shared(NamedTuple):
    queries: Ref  # and at the end, the output
    keys: Ref
    values: Ref
    queries_ready: Ref | None
    filled: Ref | None  # [2]


class MmaBlock(Block[Shared]):
    @staticmethod
    def scratch(schedule: Schedule, page_size: int, head_size: int, dtype: jnp.dtype) -> Shared:
        def tile(rows: int, least_copied: int) -> Ref:
            # cp.async shares a copy out among four warps, in tiles of eight rows.
            narrow = least_copied < 32 and not current_gpu().has_tma
            return swizzled((rows, head_size), dtype, 8 if narrow else PIECE)

        stage = tile(schedule.block_keys, page_size)
        filled = copy_barriers(-(-schedule.block_keys // page_size), 2)
        return Shared(tile(ROWS, ROWS), stage, stage, copy_barriers(1), filled)

    @classmethod
    def run_all(
        cls, for_each_job: ForEachJob, shared: Shared, schedule: Schedule, options: AttentionOptions
    ) -> None:
        for_each_job(lambda job: cls(job, shared, schedule, options)._run())

    def _run(self) -> None:
        job, shared = self.job, self.shared
        pieces = [pl.ds(left, PIECE) for left in range(0, shared.queries.shape[1], PIECE)]

        def visit(step: Array, carry: tuple[Softmax, list[Array]]) -> tuple[Softmax, list[Array]]:
            softmax, totals = carry
            self._await(KEYS)
            self._load(step, VALUES)
            scores, factor = capped(self._products(), self.options)
            softmax, weights, decay = weigh(softmax, job.mask(step, scores, 0), factor)

            self._await(VALUES)
            pl.when(step + 1 < job.steps)(lambda: self._load(step + 1, KEYS))
            begin, end = job.written(step)
            is_partial = (begin > 0) | (end < self.schedule.block_keys)
            pl.when(is_partial)(lambda: clear_unwritten(shared.values, begin, end))
            weights = weights.astype(shared.queries.dtype)
            return softmax, [
                mma(total * per_row(decay, total), weights, shared.values.at[:, piece])
                for total, piece in zip(totals, pieces, strict=True)
            ]

        ready = barrier_at(shared.queries_ready, 0)
        job.prefetch_queries(shared.queries, ready)
        self._load(jnp.int32(0), KEYS)
        job.load_queries(0, shared.queries, ready)
        start = empty_softmax(), [zeros((ROWS, PIECE))] * len(pieces)
        softmax, totals = lax.fori_loop(0, job.steps, visit, start)
        outputs = [total * per_row(1 / softmax.mass, total) for total in totals]
        job.store(0, outputs, softmax.peak + jnp.log2(softmax.mass), shared.queries)

    def _products(self) -> Array:
        queries, keys = self.shared.queries, self.shared.keys

        def add(number: Array | int, products: Array) -> Array:
            piece = pl.ds(number * PIECE, PIECE)
            return mma(products, queries.at[:, piece], keys.at[:, piece].transpose((1, 0)))

        # Unrolled, a wide head's operands would be loaded ahead, and push out the accumulators.
        block_keys, head_size = keys.shape
        start = zeros((ROWS, block_keys))
        return lax.fori_loop(0, head_size // PIECE, add, start, unroll=head_size <= 128)

    def _load(self, step: Array, half: int) -> None:
        fence()
        stage = (self.shared.keys, self.shared.values)[half]
        self.job.load(step, half, stage, barrier_at(self.shared.filled, half))

    def _await(self, half: int) -> None:
        await_copies(barrier_at(self.shared.filled, half))
