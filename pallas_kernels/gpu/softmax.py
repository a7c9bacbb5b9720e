"""An exp2 online softmax over tiles of scores in the accumulators' layout."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import fma
from pallas_kernels.gpu.layouts import ROWS, broadcast_rows, iota
from pallas_kernels.options import AttentionOptions, is_visible

LOG2_E = math.log2(math.e)
# The score of a masked key. A power of two scales exactly, so a fused multiply-add cancels it in a
# row that sees no key.
MASKED_SCORE = -(2.0**100)


class SoftmaxState(NamedTuple):
    """The running maximum and sum of each row of scores."""

    row_max: Array  # in base 2, that is, multiplied by `log2_scale`
    row_sum: Array


def init_softmax() -> SoftmaxState:
    def filled(value: float) -> Array:
        rows = jnp.full((ROWS,), value, jnp.float32)
        return plgpu.layout_cast(rows, plgpu.Layout.WGMMA.reduce(1))

    return SoftmaxState(filled(-jnp.inf), filled(0))


def apply_soft_cap(qk: Array, options: AttentionOptions) -> tuple[Array, float]:
    """Return `scores` and `log2_scale`, such that the softmax is of `exp2(scores * log2_scale)`.

    The scale is kept apart so that it fuses with the subtraction of the row's maximum.
    """
    if options.soft_cap is None:
        return qk, options.scale * LOG2_E
    # tanh is computed from exp2, since the GPU's own has 11 good bits and the cap scales its error.
    exp_2x = jnp.exp2(qk * (2 * LOG2_E * options.scale / options.soft_cap))
    return 1 - 2 / (exp_2x + 1), options.soft_cap * LOG2_E


def apply_causal_mask(
    scores: Array,
    row_offset: Array,
    group_size: int,
    window: int | None,
    indices: Callable[..., Array] = iota,
) -> Array:
    """Apply the causal and sliding-window mask to a [64, keys] tile of scores.

    Each token has `group_size` consecutive rows. `row_offset` is the distance, in rows, from the
    first key's token to the tile's first row. A kernel that has no registers to keep an iota in
    passes `indexed.indices` as `indices`.
    """
    all_visible = row_offset >= (scores.shape[1] - 1) * group_size
    if window is not None:
        all_visible &= row_offset + ROWS <= window * group_size

    def masked() -> Array:
        key = indices(scores.shape, 1)
        distance = row_offset + indices(scores.shape, 0) - key * group_size
        window_rows = None if window is None else window * group_size
        return jnp.where(is_visible(distance, window_rows), scores, MASKED_SCORE)

    return lax.cond(all_visible, lambda: scores, masked)


def update_softmax(
    softmax: SoftmaxState, scores: Array, log2_scale: float, batch_invariant: bool = False
) -> tuple[SoftmaxState, Array, Array]:
    """Return the new state, the unnormalized probabilities, and the factor that rescales `acc`."""
    if batch_invariant:
        return _update_with_fixed_rounding(softmax, scores, log2_scale)
    row_max = jnp.maximum(softmax.row_max, scores.max(axis=1) * log2_scale)
    rescale = jnp.exp2(softmax.row_max - row_max)
    probs = jnp.exp2(scores * log2_scale - broadcast_rows(row_max, scores))
    return SoftmaxState(row_max, softmax.row_sum * rescale + probs.sum(axis=1)), probs, rescale


def _update_with_fixed_rounding(
    softmax: SoftmaxState, scores: Array, log2_scale: float
) -> tuple[SoftmaxState, Array, Array]:
    """Do the same with explicit FMAs, since prefill and decode are compiled separately."""
    layout = plgpu.Layout.WGMMA
    row_layout = layout.reduce(1)
    block_max = fma.multiply_add(scores.max(axis=1), log2_scale, 0.0, row_layout)
    row_max = jnp.maximum(softmax.row_max, block_max)
    rescale = jnp.exp2(softmax.row_max - row_max)
    probs = jnp.exp2(fma.multiply_add(scores, log2_scale, broadcast_rows(-row_max, scores), layout))
    row_sum = fma.multiply_add(softmax.row_sum, rescale, probs.sum(axis=1), row_layout)
    return SoftmaxState(row_max, row_sum), probs, rescale
