"""A thread block of attention on Hopper: TMA into rings of stages, and `wgmma` that runs on."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.job import KEYS, VALUES, Block, ForEachJob, clear_unwritten
from pallas_kernels.gpu.layouts import ROWS, Ref, per_row, swizzled, zeros
from pallas_kernels.gpu.softmax import Softmax, capped, empty_softmax, weigh
from pallas_kernels.gpu.tuning import Schedule
from pallas_kernels.options import AttentionOptions

# For each thread. Two consumers and a producer share 512, as do two teams of one and one.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = {1: 232, 2: 240}, 24


class Shared(NamedTuple):
    queries: Ref  # and at the end, the output
    keys: Ref
    values: Ref
    queries_ready: Ref
    filled: Ref  # for each team, stage and half
    emptied: Ref
    cleared: Ref


class WgmmaBlock(Block[Shared]):
    @staticmethod
    def scratch(schedule: Schedule, page_size: int, head_size: int, dtype: jnp.dtype) -> Shared:
        consumers, block_keys, stages, _, teams = schedule
        ring = swizzled((teams * stages, block_keys, head_size), dtype)
        copies, halves = -(-block_keys // page_size), 2 * teams * stages
        return Shared(
            queries=swizzled((teams * consumers, ROWS, head_size), dtype),
            keys=ring,
            values=ring,
            queries_ready=plgpu.Barrier(num_barriers=teams * consumers),
            filled=plgpu.Barrier(num_arrivals=copies, num_barriers=halves),
            emptied=plgpu.Barrier(num_arrivals=consumers, num_barriers=halves),
            cleared=plgpu.Barrier(num_arrivals=consumers, num_barriers=teams),
        )

    @classmethod
    def run_all(
        cls, for_each_job: ForEachJob, shared: Shared, schedule: Schedule, options: AttentionOptions
    ) -> None:
        """A job waits for every barrier phase that it starts, so the next finds them at rest."""

        def run(role: Callable[[WgmmaBlock], None]) -> None:
            for_each_job(lambda job: role(cls(job, shared, schedule, options)))

        if not schedule.producer:
            run(cls._load_and_consume)
            return
        member = lax.div(lax.axis_index("warpgroup"), schedule.teams)

        def consume() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS[schedule.consumers], action="increase")
            run(lambda block: block._consume_or_idle(member))

        def produce() -> None:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            run(cls._produce)

        lax.cond(member < schedule.consumers, consume, produce)

    def _load_and_consume(self) -> None:
        for step in range(self.schedule.stages):
            for half in (KEYS, VALUES):
                self._load(jnp.int32(step), half)
        self._consume(0)

    def _consume_or_idle(self, consumer: Array) -> None:
        if self.schedule.consumers == 1:
            self._consume(0)
            return
        has_rows = self.job.has_rows(consumer * ROWS)
        lax.cond(has_rows, lambda: self._consume(consumer), lambda: self._idle(consumer))

    def _idle(self, consumer: Array) -> None:
        """A short tile, such as a decode row's, leaves a consumer only the barriers to keep."""

        @pl.loop(0, self.job.steps)
        def _(step: Array) -> None:
            for half in (KEYS, VALUES):
                self._await(step, half, consumer)
                self._release(step, half)

    def _produce(self) -> None:
        stages = self.schedule.stages

        @pl.loop(0, self.job.steps + stages)
        def _(step: Array) -> None:
            for half in (KEYS, VALUES):
                emptied = self._barrier(self.shared.emptied, step, half)
                pl.when(step >= stages)(partial(plgpu.barrier_wait, emptied))
                self._load(step, half)

    def _consume(self, consumer: Array | int) -> None:
        """A block's softmax runs while the previous block's values are multiplied."""
        job, shared, schedule = self.job, self.shared, self.schedule
        own = schedule.team * schedule.consumers + consumer
        queries, ready = shared.queries.at[own], shared.queries_ready.at[own]
        scores_type = plgpu.ACC((ROWS, schedule.block_keys), jnp.float32)
        total_type = plgpu.ACC(queries.shape, jnp.float32)

        def score(step: Array, products: Ref) -> None:
            plgpu.wgmma(products, queries, self._stage(step, KEYS).transpose((1, 0)))

        def soften(step: Array, products: Array, softmax: Softmax) -> tuple[Softmax, Array, Array]:
            self._release(step, KEYS)
            scores, factor = capped(products, self.options)
            return weigh(softmax, job.mask(step, scores, consumer * ROWS), factor)

        def first(products: Ref) -> tuple[Softmax, Array, Array]:
            step = jnp.int32(0)
            self._await(step, KEYS, consumer)
            score(step, products)
            softmax, weights, _ = soften(step, products[...], empty_softmax())
            self._await(step, VALUES, consumer)
            return softmax, weights.astype(queries.dtype), zeros(queries.shape)

        def visit(step: Array, carry: tuple[Softmax, Array, Array]) -> tuple[Softmax, Array, Array]:
            def multiply(products: Ref, total: Ref) -> tuple[Softmax, Array, Array]:
                softmax, last_weights, total[...] = carry
                self._await(step, KEYS, consumer)
                score(step, products)
                plgpu.wgmma(total, last_weights, self._stage(step - 1, VALUES))
                scored = plgpu.wgmma_accumulator_load(products, wait_n=1)
                # The compilers would move the softmax after the wait for `total`. This barrier
                # stops LLVM, and the loop that waits for the values stops ptxas.
                softmax, weights, decay = lax.optimization_barrier(soften(step, scored, softmax))
                self._await(step, VALUES, consumer)
                summed = total[...]
                self._release(step - 1, VALUES)
                return softmax, weights.astype(queries.dtype), summed * per_row(decay, summed)

            return pl.run_scoped(multiply, scores_type, total_type)

        job.prefetch_queries(queries, ready)
        job.load_queries(consumer * ROWS, queries, ready)
        start = pl.run_scoped(first, scores_type)
        softmax, weights, earlier = lax.fori_loop(1, job.steps, visit, start)

        def last(total: Ref) -> Array:
            total[...] = earlier
            plgpu.wgmma(total, weights, self._stage(job.steps - 1, VALUES))
            return total[...]

        total = pl.run_scoped(last, total_type)
        self._release(job.steps - 1, VALUES)
        output = total * per_row(1 / softmax.mass, total)
        job.store(consumer * ROWS, [output], softmax.peak + jnp.log2(softmax.mass), queries)

    def _slot(self, step: Array) -> Array:
        return self.schedule.team * self.schedule.stages + lax.rem(step, self.schedule.stages)

    def _stage(self, step: Array, half: int) -> Ref:
        ring = (self.shared.keys, self.shared.values)[half]
        return ring.at[self._slot(step)]

    def _barrier(self, barriers: Ref, step: Array, half: int) -> Ref:
        return barriers.at[2 * self._slot(step) + half]

    def _load(self, step: Array, half: int) -> None:
        @pl.when(step < self.job.steps)
        def _() -> None:
            filled = self._barrier(self.shared.filled, step, half)
            self.job.load(step, half, self._stage(step, half), filled)

    def _await(self, step: Array, half: int, consumer: Array | int) -> None:
        plgpu.barrier_wait(self._barrier(self.shared.filled, step, half))
        if half == VALUES:
            self._clear_unwritten(step, consumer)

    def _release(self, step: Array, half: int) -> None:
        """Call it only once the product that read the stage has been waited for."""
        if not self.schedule.producer:  # Mosaic has the warps meet before a copy starts
            self._load(step + self.schedule.stages, half)
        else:
            plgpu.barrier_arrive(self._barrier(self.shared.emptied, step, half))

    def _clear_unwritten(self, step: Array, consumer: Array | int) -> None:
        begin, end = self.job.written(step)

        @pl.when((begin > 0) | (end < self.schedule.block_keys))
        def _() -> None:
            pl.when(consumer == 0)(lambda: clear_unwritten(self._stage(step, VALUES), begin, end))
            plgpu.barrier_arrive(self.shared.cleared.at[self.schedule.team])
            plgpu.barrier_wait(self.shared.cleared.at[self.schedule.team])
