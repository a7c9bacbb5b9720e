"""Reading 64 outputs of a pipeline stage's weights into registers, whatever their format."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import bit_fields
from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.layouts import Ref, broadcast_rows
from pallas_kernels.matmuls.packed import BITS, FLOAT_CODINGS, RUN, Coding, middle_code


@dataclass
class WeightTile:
    """The refs have a column for each output, of which `outputs` selects the tile's."""

    words: Ref
    scales: Ref | None
    zeros: Ref | None
    outputs: Any
    coding: Coding | None  # With None, the words are the weights themselves.
    dtype: jnp.dtype

    @property
    def scales_sums(self) -> bool:
        """Whether the caller applies the scale, which is the same for all of the stage's inputs.

        That rounds no weight, and with few tokens there are far fewer sums than weights.
        """
        return self.scales is not None and self.scales.shape[0] == 1

    def scale(self, sums: Array) -> Array:
        return sums * self._by_output(self.scales, 0, sums).astype(sums.dtype)

    def load(self) -> Array:
        """Return the [outputs, inputs] weights, in the layout of a matmul's left operand."""
        tile = self.words.at[:, self.outputs].transpose((1, 0))
        words = plgpu.load(tile, layout=plgpu.Layout.WGMMA)
        if self.coding is None or self.scales is None:
            return words
        shifts = range(0, 16, BITS[self.coding])
        places = [(first, shift) for first in range(0, words.shape[1], RUN) for shift in shifts]
        runs = []
        for index, (first, shift) in enumerate(places):
            group = index * self.scales.shape[0] // len(places)
            run = self._center(self.coding, words[:, first : first + RUN], shift, group)
            if not self.scales_sums:
                run = run.astype(self.scales.dtype)
                run = (run * self._by_output(self.scales, group, run)).astype(self.dtype)
            runs.append(run)
        return jnp.concatenate(runs, axis=1)

    def _center(self, coding: Coding, words: Array, shift: int, group: int) -> Array:
        """Return the codes less their zero point. Each step is exact, even in bfloat16."""
        if coding in FLOAT_CODINGS:
            return bit_fields.small_floats(words, shift, FLOAT_CODINGS[coding], self.dtype)
        offset = bit_fields.mantissa_offset(self.dtype)
        low = bit_fields.nibbles(words, shift, 1, self.dtype)
        zero = (
            middle_code(coding) if self.zeros is None else self._by_output(self.zeros, group, low)
        )
        if coding == "int4":
            return low - (zero + offset)
        high = bit_fields.nibbles(words, shift + 4, 16, self.dtype)
        return (high - 17 * offset) + low - zero

    def _by_output(self, values: Ref, group: int, like: Array) -> Array:
        return load_by_output(values.at[group, self.outputs], like, current_gpu().has_tma)


def load_by_output(values: Ref, like: Array, in_shared_memory: bool) -> Array:
    """Broadcast a value for each of a tile's outputs to the shape of `like`."""
    by_row = plgpu.Layout.WGMMA.reduce(1)
    return broadcast_rows(plgpu.load(values, layout=by_row, optimized=in_shared_memory), like)
