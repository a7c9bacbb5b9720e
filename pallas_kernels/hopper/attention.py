"""The Hopper attention kernel: TMA loads into rings of stages, wgmma, an online softmax.

A thread block attends one tile of queries to a run of key blocks. A `Job` says which, so that
prefill, decode and sparse attention are one kernel.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.layouts import ROWS, iota, per_row, swizzled
from pallas_kernels.hopper.softmax import Softmax, capped, empty_softmax, weigh
from pallas_kernels.interpreter import launch
from pallas_kernels.options import AttentionOptions, Backend

Ref = Any
KEYS, VALUES = 0, 1
# For each thread. Two consumers and a producer share 512.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = 240, 24


class Schedule(NamedTuple):
    """Two consumers share their keys, which a third warpgroup then loads for them."""

    consumers: int  # warpgroups, each with 64 rows of the tile
    block_keys: int
    stages: int  # at least two


class Job(Protocol):
    """One thread block's work. It is made inside the kernel, from the refs in global memory."""

    steps: Array  # key blocks to visit; with 0, nothing is written
    queries: Ref  # [rows, head_size]: 64 rows for each consumer, or a lone one's multiple of 8
    output: Ref
    log_mass: Ref | None  # [64] takes the base-2 log of each row's softmax mass

    def load(self, step: Array, half: int, stage: Ref, barrier: Ref) -> None:
        """Starts the copies of a block's keys or values."""

    def written(self, step: Array) -> tuple[Array, Array]:
        """The range of a block's slots that hold tokens. It may reach past the block."""

    def mask(self, step: Array, scores: Array, first_row: Array | int) -> Array: ...


class Shared(NamedTuple):
    queries: Ref  # and at the end, the output
    keys: Ref
    values: Ref
    log_mass: Ref
    queries_ready: Ref
    filled: Ref  # [2 * stages]
    emptied: Ref
    cleared: Ref


def attend(
    make_job: Callable[..., Job],
    arguments: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    grid: dict[str, int],
    *,
    page_size: int,
    schedule: Schedule,
    options: AttentionOptions,
    backend: Backend,
) -> Sequence[Array]:
    """`make_job` takes a ref for each argument and each output. The last grid axis runs fastest."""
    consumers, block_keys, stages = schedule
    head_size, dtype = outputs[0].shape[-1], outputs[0].dtype
    ring = swizzled((stages, block_keys, head_size), dtype)
    shared = Shared(
        queries=swizzled((consumers, ROWS, head_size), dtype),
        keys=ring,
        values=ring,
        log_mass=plgpu.SMEM((ROWS,), jnp.float32),
        queries_ready=plgpu.Barrier(num_barriers=consumers),
        filled=plgpu.Barrier(num_arrivals=-(-block_keys // page_size), num_barriers=2 * stages),
        emptied=plgpu.Barrier(num_arrivals=consumers, num_barriers=2 * stages),
        cleared=plgpu.Barrier(num_arrivals=consumers),
    )

    def kernel(*refs: Ref) -> None:
        job = make_job(*refs[: -len(shared)])
        block = _Block(job, Shared(*refs[-len(shared) :]), schedule, options)
        pl.when(job.steps > 0)(block.run)

    threads = {"num_threads": consumers + 1, "thread_name": "warpgroup"} if consumers > 1 else {}
    return launch(
        kernel,
        arguments,
        interpret=backend == "interpret",
        out_type=tuple(outputs),
        scratch_types=list(shared),
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        **threads,
    )


def load_pages(
    pages: Ref,
    table: Ref,
    head: Array,
    first_key: Array,
    length: Array,
    half: int,
    stage: Ref,
    barrier: Ref,
) -> None:
    """Fills a stage from a sequence's page table. Past its end, the last page is repeated."""
    page_size, block_keys = pages.shape[3], stage.shape[0]
    size = min(page_size, block_keys)
    for offset in range(0, block_keys, size):
        key = first_key + offset
        page = table[lax.div(jnp.minimum(key, length - 1), page_size)]
        part = lax.rem(lax.div(key, size), page_size // size)
        source = pages.at[page, head, half, pl.ds(part * size, size)]
        plgpu.copy_gmem_to_smem(source, stage.at[pl.ds(offset, size)], barrier)


@dataclass
class _Block:
    job: Job
    shared: Shared
    schedule: Schedule
    options: AttentionOptions

    def run(self) -> None:
        consumers, _, stages = self.schedule
        if consumers == 1:
            for step in range(stages):
                for half in (KEYS, VALUES):
                    self._load(jnp.int32(step), half)
            self._consume(0)
            return
        warpgroup = lax.axis_index("warpgroup")

        def consume() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            self._consume(warpgroup)

        lax.cond(warpgroup < consumers, consume, self._produce)

    def _produce(self) -> None:
        plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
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
        rows = min(ROWS, job.queries.shape[0])
        own_rows = pl.ds(consumer * ROWS, rows)
        queries, ready = shared.queries.at[consumer], shared.queries_ready.at[consumer]
        staged = queries.at[pl.ds(0, rows)]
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
            zeros = plgpu.layout_cast(jnp.zeros(queries.shape, jnp.float32), plgpu.Layout.WGMMA)
            return softmax, weights.astype(queries.dtype), zeros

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

        plgpu.copy_gmem_to_smem(job.queries.at[own_rows], staged, ready)
        plgpu.barrier_wait(ready)
        start = pl.run_scoped(first, scores_type)
        softmax, weights, earlier = lax.fori_loop(1, job.steps, visit, start)

        def last(total: Ref) -> Array:
            total[...] = earlier
            plgpu.wgmma(total, weights, self._stage(job.steps - 1, VALUES))
            return total[...]

        total = pl.run_scoped(last, total_type)
        self._release(job.steps - 1, VALUES)
        queries[...] = (total * per_row(1 / softmax.mass, total)).astype(queries.dtype)
        if job.log_mass is not None:
            shared.log_mass[...] = softmax.peak + jnp.log2(softmax.mass)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, job.output.at[own_rows])
        if job.log_mass is not None:
            plgpu.copy_smem_to_gmem(shared.log_mass, job.log_mass)
        plgpu.wait_smem_to_gmem(0)

    def _stage(self, step: Array, half: int) -> Ref:
        ring = (self.shared.keys, self.shared.values)[half]
        return ring.at[lax.rem(step, self.schedule.stages)]

    def _barrier(self, barriers: Ref, step: Array, half: int) -> Ref:
        return barriers.at[2 * lax.rem(step, self.schedule.stages) + half]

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
        if self.schedule.consumers == 1:  # Mosaic has the warps meet before a copy starts
            self._load(step + self.schedule.stages, half)
        else:
            plgpu.barrier_arrive(self._barrier(self.shared.emptied, step, half))

    def _clear_unwritten(self, step: Array, consumer: Array | int) -> None:
        """Such values may be NaN, which a zero weight keeps."""
        begin, end = self.job.written(step)

        @pl.when((begin > 0) | (end < self.schedule.block_keys))
        def _() -> None:
            @pl.when(consumer == 0)
            def _() -> None:
                values = self._stage(step, VALUES)
                # A piece at a time, since registers are scarce beside the accumulators.
                width = math.gcd(64, values.shape[1])
                for top in range(0, values.shape[0], ROWS):
                    slot = top + iota((ROWS, width), 0)
                    for left in range(0, values.shape[1], width):
                        piece = values.at[top : top + ROWS, left : left + width]
                        found = piece[...]
                        written = (slot >= begin) & (slot < end)
                        piece[...] = jnp.where(written, found, jnp.zeros_like(found))
                plgpu.commit_smem()

            plgpu.barrier_arrive(self.shared.cleared)
            plgpu.barrier_wait(self.shared.cleared)
