"""Records what happens inside the engine's steps: each layer's output, and the sparse indices."""

from typing import NamedTuple

import jax
import numpy as np

from jaxinfer.model.decoder import LayerOutput
from jaxinfer.runner.model_step import ExtraOutputs, StepOutputs
from jaxinfer.runner.step_inputs import StepInputs
from jaxinfer.utils.rounding import cdiv
from jaxinfer.verify.reference import SparseMasks
from jaxinfer.verify.sketch import sketch
from pallas_kernels import BLOCK, SparseIndex


class _Segment(NamedTuple):
    start: int
    end: int
    sparse_index: SparseIndex  # Its arrays are stacked by layer.


class Trace:
    """A `StepObserver` that follows the first row of each step.

    A position that is computed again, as after a rejected draft, is overwritten.
    """

    extra_outputs = ExtraOutputs((LayerOutput("sketch", sketch),), sparse_index=True)

    def __init__(self) -> None:
        self.sketches: dict[int, np.ndarray] = {}  # Each position has [layers, sketch size].
        self._segments: list[_Segment] = []

    def on_step(self, inputs: StepInputs, outputs: StepOutputs) -> None:
        num_tokens = int(inputs.query_starts[1])
        end = int(inputs.lengths[0])
        start = end - num_tokens
        measures, of_layers = jax.device_get((outputs.measures, outputs.of_layers))
        for row in range(num_tokens):
            self.sketches[start + row] = of_layers["sketch"][:, row]
        if measures:
            self._segments.append(_Segment(start, end, measures.index))

    def masks(self, first_pass: bool = False) -> SparseMasks | None:
        """Returns the keys that sparse prefill attended, or None if the prompt was dense.

        A prompt runs again when RoPE's frequencies change. The last pass counts by default.
        """
        if not self._segments:
            return None
        length = self._segments[-1].end
        num_layers, num_heads = self._segments[-1].sparse_index.blocks.shape[:2]
        num_blocks = cdiv(length, BLOCK)
        masks = np.zeros((num_layers, num_heads, num_blocks, length), bool)
        segments = self._segments[::-1] if first_pass else self._segments
        for start, end, (blocks, columns, column_mask) in segments:
            first_block = start // BLOCK
            num_query_blocks = cdiv(end - start, BLOCK)
            rows = masks[:, :, first_block : first_block + num_query_blocks]
            chosen_blocks = blocks[:, :, :num_query_blocks, :num_blocks]
            rows[:] = chosen_blocks.repeat(BLOCK, axis=3)[..., :length]
            layer, head, block, column = np.nonzero(column_mask[:, :, :num_query_blocks])
            rows[layer, head, block, columns[layer, head, column]] = True
        return list(masks)
