"""The engine under test, and a look at what happens inside its steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.engine.startup import start
from jaxinfer.llm import LLM
from jaxinfer.model.decoder import LayerOutput
from jaxinfer.outputs import Prompt, RequestOutput
from jaxinfer.runner.model_step import ExtraOutputs, StepOutputs
from jaxinfer.runner.step_inputs import StepInputs
from jaxinfer.utils.rounding import cdiv
from jaxinfer.verify.sketch import sketch
from pallas_kernels import BLOCK

# For each layer, bool[heads, blocks of queries, keys]. Later queries are dense.
SparseMasks = list[np.ndarray]


class Trace:
    """Of one sequence. A position that is computed again, as after a draft, is overwritten."""

    extra_outputs = ExtraOutputs((LayerOutput("sketch", sketch),), sparse_index=True)

    def __init__(self) -> None:
        self.sketches: dict[int, np.ndarray] = {}  # by position, of each layer's output
        self._segments: list[tuple[int, int, Any]] = []

    def on_step(self, inputs: StepInputs, outputs: StepOutputs) -> None:
        end, count = int(inputs.lengths[0]), int(inputs.query_starts[1])
        _, measures, of_layers = jax.device_get(outputs)
        sketches = of_layers["sketch"]
        self.sketches |= {end - count + row: sketches[:, row] for row in range(count)}
        if measures:
            self._segments.append((end - count, end, measures.index))

    def masks(self, first_pass: bool = False) -> SparseMasks | None:
        """The keys that sparse prefill attended, the last time or the first that it ran."""
        if not self._segments:
            return None
        _, length, index = self._segments[-1]
        masks = np.zeros((*index.blocks.shape[:2], cdiv(length, BLOCK), length), bool)
        segments = self._segments[::-1] if first_pass else self._segments
        for begin, end, (blocks, columns, column_mask) in segments:
            first = begin // BLOCK
            count = cdiv(end - begin, BLOCK)
            rows = masks[:, :, first : first + count]
            rows[:] = blocks[:, :, :count, : masks.shape[2]].repeat(BLOCK, axis=3)[..., :length]
            layer, head, block, place = np.nonzero(column_mask[:, :, :count])
            rows[layer, head, block, columns[layer, head, place]] = True
        return list(masks)


class Subject:
    def __init__(self, config: EngineConfig) -> None:
        started = start(config)
        self.llm = LLM.from_started(started)
        self.config = started.config
        self.checkpoint = started.checkpoint
        self.input_processor = started.input_processor
        self._engine = started.engine
        self.layout = started.engine.layout
        self.longest = self.input_processor.longest_output(Prompt([]))
        vocabulary = self.input_processor.vocabulary
        self.real_ids = set(vocabulary.ids if vocabulary else range(self.layout.spec.vocab_size))

    def is_sparse(self, prompt_length: int) -> bool:
        sparse = self.config.sparse_attention
        return sparse is not None and sparse.applies_to(prompt_length)

    def generate(self, prompts: list[Prompt], params: SamplingParams) -> list[RequestOutput]:
        return self.llm.generate(prompts, params, use_tqdm=False)

    @contextmanager
    def traced(self) -> Iterator[Trace]:
        """For requests that run one at a time. Nothing is cached at the start."""
        trace = Trace()
        self.llm.reset_prefix_cache()
        with self._engine.observed_by(trace):
            yield trace
