"""Attention on Hopper for heads of 256 and more, whose accumulator takes half of the registers."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.layouts import ROWS, Ref, broadcast_rows, unknown_zero, zeros
from pallas_kernels.gpu.softmax import SoftmaxState, apply_soft_cap, init_softmax, update_softmax
from pallas_kernels.gpu.wgmma_attention import WgmmaBlock
from pallas_kernels.paged_attention.pages import KEYS, VALUES


class WideWgmmaBlock(WgmmaBlock):
    """Finishes a block of keys before it starts the next, so a consumer holds one tile of scores.

    The tensor cores still have work during a consumer's softmax if there is a second consumer. It
    takes either 64 more rows, or the other half of the value columns (see `Schedule.value_parts`).
    """

    def _consume(self, consumer: Array | int) -> None:
        if not self.schedule.consumers_share_rows:
            super()._consume(consumer)
            return
        queries = self.shared.queries.at[0]
        ready = self.shared.queries_ready.at[0]
        # The previous job's output passes through this buffer, and must have left it.
        self._sync_consumers()

        @pl.when(consumer == 0)
        def _() -> None:
            self.job.prefetch_queries(queries, ready)
            self.job.load_queries(0, queries, ready)

        self._sync_consumers()
        self.job.attend_and_store(partial(self._attend_steps, consumer, queries), 0, queries)

    def _attend_steps(
        self, consumer: Array | int, queries: Ref, begin: Array | int, end: Array
    ) -> tuple[list[Array], Array]:
        schedule = self.schedule
        first_row = schedule.first_row(consumer)
        num_columns = (self.options.value_size or queries.shape[1]) // schedule.value_parts
        first_column = consumer * num_columns if schedule.consumers_share_rows else 0
        # The values of a latent cache arrive with its keys, and keep their stage in use.
        is_latent = self.options.value_size is not None

        def qk_matmul(step: Array, qk: Ref) -> Array:
            rows = pl.ds(unknown_zero(step) * ROWS, ROWS)
            plgpu.wgmma(qk, queries.at[rows], self._stage(step, KEYS).transpose((1, 0)))
            return qk[...]

        def pv_matmul(step: Array, probs: Array, initial: Array, acc: Ref) -> Array:
            acc[...] = initial
            values = self._stage(step, VALUES).at[:, pl.ds(first_column, num_columns)]
            plgpu.wgmma(acc, probs.astype(values.dtype), values)
            return acc[...]

        def attend_block(
            step: Array, carry: tuple[SoftmaxState, Array]
        ) -> tuple[SoftmaxState, Array]:
            softmax, acc = carry
            self._await(step, KEYS, consumer)
            qk_type = plgpu.ACC((ROWS, schedule.block_keys), jnp.float32)
            qk = pl.run_scoped(partial(qk_matmul, step), qk_type)
            if not is_latent:
                self._release(step, KEYS)

            scores, log2_scale = apply_soft_cap(qk, self.options)
            scores = self.job.mask(step, scores, first_row)
            softmax, probs, rescale = update_softmax(
                softmax, scores, log2_scale, self.options.batch_invariant
            )

            if not is_latent:
                self._await(step, VALUES, consumer)
            add_block = partial(pv_matmul, step, probs, acc * broadcast_rows(rescale, acc))
            acc = pl.run_scoped(add_block, plgpu.ACC((ROWS, num_columns), jnp.float32))
            self._release(step, KEYS if is_latent else VALUES)
            return softmax, acc

        initial = init_softmax(), zeros((ROWS, num_columns))
        softmax, acc = lax.fori_loop(begin, end, attend_block, initial)
        if schedule.consumers_share_rows:
            # The output may now overwrite the queries, so the other consumer must be done too.
            self._sync_consumers()
        # The output goes in pieces, since a job has no registers to fold all of it at once.
        pieces = [acc[:, column : column + 64] for column in range(0, num_columns, 64)]
        outputs = [piece * broadcast_rows(1 / softmax.row_sum, piece) for piece in pieces]
        return outputs, softmax.row_max + jnp.log2(softmax.row_sum)

    def _slot(self, step: Array) -> Array:
        return super()._slot(step) + unknown_zero(step)
