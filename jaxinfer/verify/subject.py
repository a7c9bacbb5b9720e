"""The engine under test."""

from collections.abc import Iterator
from contextlib import contextmanager

from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.engine.startup import start
from jaxinfer.llm import LLM
from jaxinfer.outputs import Prompt, RequestOutput
from jaxinfer.verify.trace import Trace


class Subject:
    """An `LLM`, together with the parts of its engine that the checks need to see."""

    def __init__(self, config: EngineConfig) -> None:
        started = start(config)
        self.llm = LLM.from_started(started)
        self.config = started.config
        self.checkpoint = started.checkpoint
        self.input_processor = started.input_processor
        self._engine = started.engine
        self.layout = started.engine.layout
        # No sequence, with its output, can be longer than this.
        self.longest = self.input_processor.longest_output(Prompt([]))
        vocabulary = self.input_processor.vocabulary
        # The logits of all other ids are padding.
        self.real_ids = set(vocabulary.ids if vocabulary else range(self.layout.spec.vocab_size))

    def is_sparse(self, prompt_length: int) -> bool:
        sparse = self.config.sparse_attention
        return sparse is not None and sparse.applies_to(prompt_length)

    def generate(self, prompts: list[Prompt], params: SamplingParams) -> list[RequestOutput]:
        return self.llm.generate(prompts, params, use_tqdm=False)

    @contextmanager
    def traced(self) -> Iterator[Trace]:
        """Clears the prefix cache, and records the steps of requests that run one at a time."""
        trace = Trace()
        self.llm.reset_prefix_cache()
        with self._engine.observed_by(trace):
            yield trace
