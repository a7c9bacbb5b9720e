"""Attention on Ampere, Ada and Blackwell, with the synchronous `mma` instruction."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.attention_job import ForEachJob, ThreadBlock
from pallas_kernels.gpu.copies import await_copies, barrier_at, copy_barriers, fence
from pallas_kernels.gpu.layouts import MMA_COLUMNS, ROWS, Ref, broadcast_rows, swizzled, zeros
from pallas_kernels.gpu.mma import mma
from pallas_kernels.gpu.softmax import SoftmaxState, apply_soft_cap, init_softmax, update_softmax
from pallas_kernels.gpu.stages import widen_fp8, zero_unwritten_values
from pallas_kernels.gpu.tuning import Schedule
from pallas_kernels.options import AttentionOptions
from pallas_kernels.paged_attention.pages import KEYS, VALUES


class SharedMemory(NamedTuple):
    queries: Ref  # holds the output at the end
    keys: Ref
    values: Ref
    queries_ready: Ref | None
    filled: Ref | None  # one barrier for the keys, and one for the values


class MmaBlock(ThreadBlock[SharedMemory]):
    """Runs a job in one warpgroup, which loads values while it multiplies keys, and vice versa."""

    @staticmethod
    def scratch(schedule: Schedule, pages: Array, options: AttentionOptions) -> SharedMemory:
        _, _, _, page_size, head_size = pages.shape
        value_columns = (options.value_size or head_size) // schedule.value_parts

        def tile(rows: int, columns: int, rows_per_copy: int) -> Ref:
            # cp.async divides a copy among four warps, in tiles of eight rows.
            is_narrow = rows_per_copy < 32 and not current_gpu().has_tma
            return swizzled((rows, columns), pages.dtype, 8 if is_narrow else MMA_COLUMNS)

        return SharedMemory(
            queries=tile(ROWS, head_size, ROWS),
            keys=tile(schedule.block_keys, head_size, page_size),
            values=tile(schedule.block_keys, value_columns, page_size),
            queries_ready=copy_barriers(1),
            filled=copy_barriers(pl.cdiv(schedule.block_keys, page_size), num_barriers=2),
        )

    @classmethod
    def run_all(
        cls,
        for_each_job: ForEachJob,
        shared: SharedMemory,
        schedule: Schedule,
        options: AttentionOptions,
        is_fp8: bool,
    ) -> None:
        for_each_job(lambda job: cls(job, shared, schedule, options, is_fp8)._run())

    def _run(self) -> None:
        job = self.job
        shared = self.shared
        pieces = [
            pl.ds(column, MMA_COLUMNS) for column in range(0, shared.values.shape[1], MMA_COLUMNS)
        ]

        def attend_block(
            step: Array, carry: tuple[SoftmaxState, list[Array]]
        ) -> tuple[SoftmaxState, list[Array]]:
            softmax, accs = carry
            self._await(KEYS)
            self._load(step, VALUES)
            scores, log2_scale = apply_soft_cap(self._qk_matmul(), self.options)
            softmax, probs, rescale = update_softmax(
                softmax, job.mask(step, scores, 0), log2_scale, self.options.batch_invariant
            )

            self._await(VALUES)
            pl.when(step + 1 < job.num_steps)(lambda: self._load(step + 1, KEYS))
            if not self.is_fp8:
                begin, end = job.written_range(step)
                is_partial = (begin > 0) | (end < self.schedule.block_keys)
                pl.when(is_partial)(lambda: zero_unwritten_values(shared.values, begin, end))
            probs = probs.astype(shared.queries.dtype)
            return softmax, [
                mma(acc * broadcast_rows(rescale, acc), probs, shared.values.at[:, piece])
                for acc, piece in zip(accs, pieces, strict=True)
            ]

        def attend_steps(begin: Array | int, end: Array) -> tuple[list[Array], Array]:
            initial = init_softmax(), [zeros((ROWS, MMA_COLUMNS))] * len(pieces)
            softmax, accs = lax.fori_loop(begin, end, attend_block, initial)
            outputs = [acc * broadcast_rows(1 / softmax.row_sum, acc) for acc in accs]
            return outputs, softmax.row_max + jnp.log2(softmax.row_sum)

        ready = barrier_at(shared.queries_ready, 0)
        job.prefetch_queries(shared.queries, ready)
        self._load(jnp.int32(0), KEYS)
        job.load_queries(0, shared.queries, ready)
        job.attend_and_store(attend_steps, 0, shared.queries)

    def _qk_matmul(self) -> Array:
        queries = self.shared.queries
        keys = self.shared.keys

        def add(i: Array | int, qk: Array) -> Array:
            piece = pl.ds(i * MMA_COLUMNS, MMA_COLUMNS)
            return mma(qk, queries.at[:, piece], keys.at[:, piece].transpose((1, 0)))

        # If a wide head's loop were unrolled, its operands would be loaded early and the
        # accumulators would spill.
        block_keys, head_size = keys.shape
        initial = zeros((ROWS, block_keys))
        return lax.fori_loop(0, head_size // MMA_COLUMNS, add, initial, unroll=head_size <= 128)

    def _load(self, step: Array, k_or_v: int) -> None:
        fence()
        self.job.load_kv(step, k_or_v, self._stage(k_or_v), barrier_at(self.shared.filled, k_or_v))

    def _await(self, k_or_v: int) -> None:
        await_copies(barrier_at(self.shared.filled, k_or_v))
        if self.is_fp8:
            widen_fp8(self._stage(k_or_v), k_or_v)

    def _stage(self, k_or_v: int) -> Ref:
        return (self.shared.keys, self.shared.values)[k_or_v]
