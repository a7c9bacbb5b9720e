"""An exp2 online softmax over tiles of scores in the accumulators' layout."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.layouts import ROWS, iota, per_row
from pallas_kernels.options import AttentionOptions, is_visible

LOG2_E = math.log2(math.e)
# A power of two scales exactly, so a fused multiply-add cancels it in a row that sees no key.
HIDDEN = -(2.0**100)


class Softmax(NamedTuple):
    peak: Array  # in units of log 2
    mass: Array


def empty_softmax() -> Softmax:
    def filled(value: float) -> Array:
        rows = jnp.full((ROWS,), value, jnp.float32)
        return plgpu.layout_cast(rows, plgpu.Layout.WGMMA.reduce(1))

    return Softmax(filled(-jnp.inf), filled(0))


def capped(products: Array, options: AttentionOptions) -> tuple[Array, float]:
    """Scores, and the factor that takes them to units of log 2."""
    if options.soft_cap is None:
        return products, options.scale * LOG2_E
    # tanh through exp2: the GPU's own tanh has 11 good bits, and the cap multiplies its error.
    growth = jnp.exp2(products * (2 * LOG2_E * options.scale / options.soft_cap))
    return 1 - 2 / (growth + 1), options.soft_cap * LOG2_E


def hide_unseen(
    scores: Array, lead: Array, group: int, window: int | None, indices: Callable[..., Array] = iota
) -> Array:
    """Row r is at position r // group, and the first lies `lead` rows past the first key.

    A kernel that has no registers to keep an iota in passes `indexed.indices`.
    """
    all_visible = lead >= (scores.shape[1] - 1) * group
    if window is not None:
        all_visible &= lead + ROWS <= window * group

    def masked() -> Array:
        key = indices(scores.shape, 1)
        distance = lead + indices(scores.shape, 0) - key * group
        return jnp.where(is_visible(distance, window and window * group), scores, HIDDEN)

    return lax.cond(all_visible, lambda: scores, masked)


def weigh(softmax: Softmax, scores: Array, factor: float) -> tuple[Softmax, Array, Array]:
    """Also returns the scores' weights, and the factor by which earlier ones shrink."""
    peak = jnp.maximum(softmax.peak, scores.max(axis=1) * factor)
    decay = jnp.exp2(softmax.peak - peak)
    weights = jnp.exp2(scores * factor - per_row(peak, scores))
    return Softmax(peak, softmax.mass * decay + weights.sum(axis=1)), weights, decay
