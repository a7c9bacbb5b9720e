"""Attention on Hopper: TMA loads into ring buffers, and asynchronous `wgmma`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.attention_job import ForEachJob, ThreadBlock
from pallas_kernels.gpu.layouts import ROWS, Ref, broadcast_rows, swizzled, zeros
from pallas_kernels.gpu.softmax import SoftmaxState, apply_soft_cap, init_softmax, update_softmax
from pallas_kernels.gpu.stages import widen_fp8, zero_unwritten_values
from pallas_kernels.gpu.tuning import Schedule
from pallas_kernels.options import AttentionOptions
from pallas_kernels.paged_attention.pages import KEYS, VALUES

# Registers per thread, by the number of consumers. Two consumers and a producer share 512, as do
# two teams that each have one consumer and one producer.
CONSUMER_REGISTERS = {1: 232, 2: 240}
PRODUCER_REGISTERS = 24

# What passes from one key block to the next: the softmax, the block's probabilities, which are not
# yet multiplied with its values, and the accumulator.
Carry = tuple[SoftmaxState, Array, Array]


class SharedMemory(NamedTuple):
    queries: Ref  # holds the output at the end
    keys: Ref
    values: Ref | None  # A latent cache has none.
    queries_ready: Ref
    filled: Ref  # a stage's copies have arrived; for each team, stage, and K or V
    emptied: Ref  # every consumer has finished reading a stage
    synced: Ref  # every consumer of a team has come this far


class WgmmaBlock(ThreadBlock[SharedMemory]):
    """Runs a job as FlashAttention-3 does, with an optional producer warpgroup for the loads."""

    @staticmethod
    def scratch(schedule: Schedule, pages: Array, options: AttentionOptions) -> SharedMemory:
        _, _, _, page_size, head_size = pages.shape
        consumers, block_keys, stages, _, teams, _ = schedule
        ring = swizzled((teams * stages, block_keys, head_size), pages.dtype)
        query_slots = teams * schedule.tile_rows // ROWS
        num_copies = pl.cdiv(block_keys, page_size)
        num_barriers = 2 * teams * stages
        return SharedMemory(
            queries=swizzled((query_slots, ROWS, head_size), pages.dtype),
            keys=ring,
            values=None if options.value_size else ring,
            queries_ready=plgpu.Barrier(num_barriers=query_slots),
            filled=plgpu.Barrier(num_arrivals=num_copies, num_barriers=num_barriers),
            emptied=plgpu.Barrier(num_arrivals=consumers, num_barriers=num_barriers),
            synced=plgpu.Barrier(num_arrivals=consumers, num_barriers=teams),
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
        """Run each job. A job awaits every barrier phase that it starts, so none carries over."""

        def run(role: Callable[[WgmmaBlock], None]) -> None:
            for_each_job(lambda job: role(cls(job, shared, schedule, options, is_fp8)))

        if not schedule.producer:
            run(cls._load_and_consume)
            return
        index_in_team = lax.div(lax.axis_index("warpgroup"), schedule.teams)

        def consume() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS[schedule.consumers], action="increase")
            run(lambda block: block._consume_or_idle(index_in_team))

        def produce() -> None:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            run(cls._produce)

        lax.cond(index_in_team < schedule.consumers, consume, produce)

    def _load_and_consume(self) -> None:
        for step in range(self.schedule.stages):
            for k_or_v in self._rings:
                self._load(jnp.int32(step), k_or_v)
        self._consume(0)

    def _consume_or_idle(self, consumer: Array) -> None:
        if self.schedule.consumers == 1:
            self._consume(0)
            return
        has_rows = self.job.has_rows(self.schedule.first_row(consumer))
        lax.cond(has_rows, lambda: self._consume(consumer), lambda: self._idle(consumer))

    def _idle(self, consumer: Array) -> None:
        """Keep the barriers in step for a consumer that has no rows in a short tile."""

        @pl.loop(0, self.job.num_steps)
        def _(step: Array) -> None:
            for k_or_v in self._rings:
                self._await(step, k_or_v, consumer)
                self._release(step, k_or_v)

    def _produce(self) -> None:
        stages = self.schedule.stages

        @pl.loop(0, self.job.num_steps + stages)
        def _(step: Array) -> None:
            for k_or_v in self._rings:
                emptied = self._barrier(self.shared.emptied, step, k_or_v)
                pl.when(step >= stages)(partial(plgpu.barrier_wait, emptied))
                self._load(step, k_or_v)

    def _consume(self, consumer: Array | int) -> None:
        query_slot = self.schedule.team * self.schedule.consumers + consumer
        queries = self.shared.queries.at[query_slot]
        ready = self.shared.queries_ready.at[query_slot]
        attend_steps = partial(self._attend_steps, consumer, queries)
        self.job.prefetch_queries(queries, ready)
        self.job.load_queries(consumer * ROWS, queries, ready)
        self.job.attend_and_store(attend_steps, consumer * ROWS, queries)

    def _attend_steps(
        self, consumer: Array | int, queries: Ref, begin: Array | int, end: Array
    ) -> tuple[list[Array], Array]:
        """Attend 64 rows. A block's softmax overlaps the previous block's P @ V matmul."""
        qk_type = plgpu.ACC((ROWS, self.schedule.block_keys), jnp.float32)
        acc_type = plgpu.ACC(queries.shape, jnp.float32)

        def start_qk_matmul(step: Array, qk: Ref) -> None:
            plgpu.wgmma(qk, queries, self._stage(step, KEYS).transpose((1, 0)))

        def softmax_step(
            step: Array, qk: Array, softmax: SoftmaxState
        ) -> tuple[SoftmaxState, Array, Array]:
            self._release(step, KEYS)
            scores, log2_scale = apply_soft_cap(qk, self.options)
            scores = self.job.mask(step, scores, consumer * ROWS)
            return update_softmax(softmax, scores, log2_scale, self.options.batch_invariant)

        def first_block(step: Array, qk: Ref) -> Carry:
            self._await(step, KEYS, consumer)
            start_qk_matmul(step, qk)
            softmax, probs, _ = softmax_step(step, qk[...], init_softmax())
            self._await(step, VALUES, consumer)
            return softmax, probs.astype(queries.dtype), zeros(queries.shape)

        def next_block(step: Array, carry: Carry) -> Carry:
            def multiply(qk: Ref, acc: Ref) -> Carry:
                softmax, previous_probs, carried_acc = carry
                acc[...] = carried_acc
                self._await(step, KEYS, consumer)
                start_qk_matmul(step, qk)
                plgpu.wgmma(acc, previous_probs, self._stage(step - 1, VALUES))
                ready_qk = plgpu.wgmma_accumulator_load(qk, wait_n=1)
                # The compilers would move the softmax after the wait for `acc`. This barrier
                # stops LLVM, and the loop that waits for the values stops ptxas.
                softmax, probs, rescale = lax.optimization_barrier(
                    softmax_step(step, ready_qk, softmax)
                )
                self._await(step, VALUES, consumer)
                ready_acc = acc[...]
                self._release(step - 1, VALUES)
                probs = probs.astype(queries.dtype)
                return softmax, probs, ready_acc * broadcast_rows(rescale, ready_acc)

            return pl.run_scoped(multiply, qk_type, acc_type)

        initial = pl.run_scoped(partial(first_block, jnp.int32(begin)), qk_type)
        softmax, probs, previous_acc = lax.fori_loop(begin + 1, end, next_block, initial)

        def last_block(acc: Ref) -> Array:
            acc[...] = previous_acc
            plgpu.wgmma(acc, probs, self._stage(end - 1, VALUES))
            return acc[...]

        acc = pl.run_scoped(last_block, acc_type)
        self._release(end - 1, VALUES)
        output = acc * broadcast_rows(1 / softmax.row_sum, acc)
        return [output], softmax.row_max + jnp.log2(softmax.row_sum)

    @property
    def _rings(self) -> tuple[int, ...]:
        return (KEYS,) if self.shared.values is None else (KEYS, VALUES)

    def _slot(self, step: Array) -> Array:
        return self.schedule.team * self.schedule.stages + lax.rem(step, self.schedule.stages)

    def _stage(self, step: Array, k_or_v: int) -> Ref:
        if k_or_v == KEYS:
            return self.shared.keys.at[self._slot(step)]
        if self.shared.values is None:
            return self.shared.keys.at[self._slot(step), :, : self.options.value_size]
        return self.shared.values.at[self._slot(step)]

    def _barrier(self, barriers: Ref, step: Array, k_or_v: int) -> Ref:
        return barriers.at[2 * self._slot(step) + k_or_v]

    def _load(self, step: Array, k_or_v: int) -> None:
        @pl.when(step < self.job.num_steps)
        def _() -> None:
            filled = self._barrier(self.shared.filled, step, k_or_v)
            self.job.load_kv(step, k_or_v, self._stage(step, k_or_v), filled)

    def _await(self, step: Array, k_or_v: int, consumer: Array | int) -> None:
        plgpu.barrier_wait(self._barrier(self.shared.filled, step, k_or_v))
        if self.is_fp8:
            widen_fp8(self._stage(step, k_or_v), k_or_v, consumer, self.schedule.consumers)
            if self.schedule.consumers > 1:
                self._sync_consumers()
        elif k_or_v == self._rings[-1]:  # That ring holds the values.
            self._clear_unwritten(step, consumer)

    def _release(self, step: Array, k_or_v: int) -> None:
        """Free a stage for its next load. The matmul that reads it must have been awaited."""
        if not self.schedule.producer:  # Mosaic syncs the warps before a copy starts.
            self._load(step + self.schedule.stages, k_or_v)
        else:
            plgpu.barrier_arrive(self._barrier(self.shared.emptied, step, k_or_v))

    def _clear_unwritten(self, step: Array, consumer: Array | int) -> None:
        begin, end = self.job.written_range(step)

        @pl.when((begin > 0) | (end < self.schedule.block_keys))
        def _() -> None:
            pl.when(consumer == 0)(
                lambda: zero_unwritten_values(self._stage(step, VALUES), begin, end)
            )
            self._sync_consumers()

    def _sync_consumers(self) -> None:
        plgpu.barrier_arrive(self.shared.synced.at[self.schedule.team])
        plgpu.barrier_wait(self.shared.synced.at[self.schedule.team])
