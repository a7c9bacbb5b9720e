"""What a kernel changes in a block of keys or values, once that has arrived in shared memory."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.gpu import bit_fields, indexed
from pallas_kernels.gpu.copies import fence
from pallas_kernels.gpu.layouts import ROWS, Ref
from pallas_kernels.paged_attention.pages import FP8, is_fp8


class _Piece(NamedTuple):
    ref: Ref
    first_row: int
    layout: Any


def zero_unwritten_values(values: Ref, begin: Array, end: Array) -> None:
    """Zero the values outside [begin, end). They may be NaN, and 0 * NaN is NaN."""
    for piece, first_row, layout in _pieces(values):
        slot = first_row + indexed.indices(piece.shape, 0, layout)
        loaded = piece[...]
        piece[...] = jnp.where((slot >= begin) & (slot < end), loaded, jnp.zeros_like(loaded))
    fence()


def with_fp8_as(dtype: DTypeLike, arguments: Any) -> Any:
    """Give FP8 pages the dtype of the stages, since a copy cannot convert. No bit changes."""

    def relabel(array: Array) -> Array:
        return lax.bitcast_convert_type(array, dtype) if is_fp8(array) else array

    return jax.tree.map(relabel, arguments)


def widen_fp8(stage: Ref, k_or_v: int, consumer: Array | int = 0, num_consumers: int = 1) -> None:
    """Replace each pair of FP8 codes by its key or its value. Several consumers share the work.

    The result is always finite, so unwritten values need no zeroing.
    """

    def widen(pieces: list[_Piece]) -> None:
        for piece, _, layout in pieces:
            words = lax.bitcast_convert_type(plgpu.load(piece, layout=layout), jnp.uint16)
            piece[...] = bit_fields.small_floats(words, 8 * k_or_v, FP8, stage.dtype, layout)

    pieces = list(_pieces(stage))
    for index in range(num_consumers):
        pl.when(consumer == index)(partial(widen, pieces[index::num_consumers]))
    fence()


def _pieces(stage: Ref) -> Iterator[_Piece]:
    """A stage is taken a piece at a time, since the accumulators leave few registers free."""
    height = min(ROWS, stage.shape[0])
    width = math.gcd(64, stage.shape[1])
    # The accumulators' layout needs 64 rows. This one fits fewer, in tiles of any width.
    by_eight_rows = plgpu.Layout.SMEM_GMEM_COPY((height, width), stage.dtype, swizzle=16)
    layout = plgpu.Layout.WGMMA if height == ROWS else by_eight_rows
    for row in range(0, stage.shape[0], height):
        for column in range(0, stage.shape[1], width):
            yield _Piece(stage.at[row : row + height, column : column + width], row, layout)
