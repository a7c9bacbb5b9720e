"""The engine under test, and a look at what happens inside its steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.llm import LLM
from jaxinfer.outputs import Prompt, RequestOutput
from jaxinfer.runner.backbone import StepOutputs
from jaxinfer.runner.step_inputs import StepInputs
from pallas_kernels import BLOCK

# For each layer, bool[heads, blocks of queries, keys]. Later queries are dense.
SparseMasks = list[np.ndarray]


class Trace:
    """Of one sequence. A position that is computed again, as after a draft, is overwritten."""

    def __init__(self) -> None:
        self.sketches: dict[int, np.ndarray] = {}  # by position, of each layer's output
        self._segments: list[tuple[int, int, Any]] = []

    def record(self, inputs: StepInputs, outputs: StepOutputs) -> None:
        end, count = int(inputs.lengths[0]), int(inputs.query_starts[1])
        _, measures, sketches = jax.device_get(outputs)
        self.sketches |= {end - count + row: sketches[:, row] for row in range(count)}
        if measures:
            self._segments.append((end - count, end, measures.index))

    def masks(self, first_pass: bool = False) -> SparseMasks | None:
        """The keys that sparse prefill attended, the last time or the first that it ran."""
        if not self._segments:
            return None
        _, length, index = self._segments[-1]
        masks = np.zeros((*index.blocks.shape[:2], -(-length // BLOCK), length), bool)
        for start, end, (blocks, columns, column_mask) in self._segments[
            :: -1 if first_pass else 1
        ]:
            first, count = start // BLOCK, -(-(end - start) // BLOCK)
            own = masks[:, :, first : first + count]
            own[:] = blocks[:, :, :count, : masks.shape[2]].repeat(BLOCK, axis=3)[..., :length]
            layer, head, block, place = np.nonzero(column_mask[:, :, :count])
            own[layer, head, block, columns[layer, head, place]] = True
        return list(masks)


class Subject:
    def __init__(self, config: EngineConfig) -> None:
        self.llm = LLM(**config.model_dump(exclude_unset=True))
        self.config, self.layout = self.llm.config, self.llm._engine.layout
        self.checkpoint, self.input_processor = self.llm._checkpoint, self.llm._input_processor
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
        trace, runners = Trace(), self.llm._engine.runners.values()
        self.llm.reset_prefix_cache()
        for runner in runners:
            runner.watcher = trace.record
        try:
            yield trace
        finally:
            for runner in runners:
                runner.watcher = None
