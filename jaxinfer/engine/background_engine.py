"""An engine with its checks and its background loop, as the server and `AsyncLLM` use it."""

import sys
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

from jaxinfer.checkpoint.adapters.adapter import Adapter
from jaxinfer.checkpoint.adapters.modules import read_modules
from jaxinfer.checkpoint.adapters.peft_files import read_adapter, split_off_adapter
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.config import BeamSearchParams, EngineConfig, SamplingParams
from jaxinfer.engine.adapters import DEFAULT_MAX_RANK
from jaxinfer.engine.background_loop import BackgroundLoop, EngineEnded, OnFinish
from jaxinfer.engine.beam_search import BeamSearchRequest
from jaxinfer.engine.cluster.engines import Follower
from jaxinfer.engine.samples import SamplingRequest
from jaxinfer.engine.startup import start
from jaxinfer.outputs import Prompt, RequestOutput, merge
from jaxinfer.scheduler.sequence import ANYONE, Caller
from jaxinfer.text.messages import Conversation
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.utils.errors import check_each

__all__ = [
    "DEFAULT_MAX_RANK",
    "Adapter",
    "BackgroundEngine",
    "Caller",
    "Deltas",
    "EngineEnded",
    "OnFinish",
    "rank_needed_by",
    "whole_outputs",
]

# Work starts when it is first read, and is aborted when it is closed.
Deltas = AsyncGenerator[list[RequestOutput], None]


class BackgroundEngine:
    """One thread calls `run`. What checks or tokenizes blocks, and may run on any other."""

    def __init__(self, config: EngineConfig) -> None:
        started = start(config)
        self.config = started.config
        self._input_processor = started.input_processor
        self._engine = started.engine
        self.adapters = started.adapters
        self.default_sampling = started.checkpoint.default_sampling()
        self.vocabulary = self._input_processor.vocabulary
        self.vocab_size = started.checkpoint.spec.vocab_size
        self.hidden_size = started.checkpoint.spec.hidden_size
        one_token = SamplingParams(temperature=0, seed=0, max_tokens=1)
        probe = partial(self._input_processor.make_request, "probe", Prompt([0]), one_token)
        self.loop = BackgroundLoop(self._engine, probe)

    @property
    def is_follower(self) -> bool:
        return isinstance(self._engine, Follower)

    def warm_up(self) -> None:
        self._engine.warm_up(use_tqdm=sys.stderr.isatty())  # A bar would litter a log file.
        self.loop.stats = self._engine.stats()

    def run(self) -> None:
        """Until `loop.stop`, on host 0 if there are several."""
        if isinstance(self._engine, Follower):
            self._engine.follow()
        else:
            self.loop.run()

    def read_prompt(self, item: Any) -> Prompt:
        return self._input_processor.read_prompt(item)

    def encode(self, text: str, add_special_tokens: bool) -> Prompt:
        return Prompt(self.tokenizer.encode(text, add_special_tokens), text)

    def encode_chat(self, messages: Conversation, options: Mapping[str, Any]) -> Prompt:
        return self.tokenizer.encode_chat(messages, None, options)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._input_processor.tokenizer

    def decode(self, tokens: list[int]) -> str:
        self._input_processor.check_ids("the list", tokens)
        return self.tokenizer.hf.backend_tokenizer.decode(tokens, skip_special_tokens=False)

    def check_prompt(self, prompt: Prompt) -> None:
        self._input_processor.check_prompt(prompt)

    @property
    def max_length(self) -> int:
        """It is less than `max_model_len` if the KV cache cannot hold that many tokens."""
        return self.longest_output(Prompt([]))

    def longest_output(self, prompt: Prompt) -> int:
        return self._input_processor.longest_output(prompt)

    def make_requests(
        self,
        prompts: list[Prompt],
        params: SamplingParams,
        each_token: bool,
        caller: Caller = ANYONE,
        adapter: Adapter | None = None,
    ) -> list[SamplingRequest]:
        """Checks the input, and returns what `loop.stream` takes."""
        check_each(self._input_processor.check_prompt, prompts)
        params = self._input_processor.check(prompts[0], params, caller)
        requests = [
            self._input_processor.make_request("", prompt, params, caller=caller, adapter=adapter)
            for prompt in prompts
        ]
        for request in requests:
            request.reports_each_token = each_token
        return requests

    def beam_search(
        self,
        prompts: list[Prompt],
        params: BeamSearchParams,
        n: int,
        caller: Caller = ANYONE,
        on_finish: OnFinish | None = None,
        adapter: Adapter | None = None,
    ) -> Deltas:
        """Each prompt's `n` best beams come as finished samples."""

        def make_search(prompt: Prompt) -> BeamSearchRequest:
            return self._input_processor.make_beam_search(
                "", prompt, params, caller, adapter=adapter
            )

        return self._search(check_each(make_search, prompts), n, on_finish)

    async def _search(
        self, searches: list[BeamSearchRequest], n: int, on_finish: OnFinish | None
    ) -> Deltas:
        results = []
        for wave in self._engine.in_waves(searches):
            results += await whole_outputs(self.loop.stream(wave, on_finish))
        for position, result in enumerate(results):
            result.request_id = str(position)
            result.outputs = result.outputs[:n]
        yield results


def rank_needed_by(adapter_path: str, config: EngineConfig) -> int:
    """Returns an adapter's largest rank, and refuses a bad one without loading a model."""
    return _largest_rank(ModelFiles(adapter_path, None, config.download_dir))


def own_adapter_rank(config: EngineConfig) -> int | None:
    """Returns the largest rank of the adapter that `model` names, or None if it names none."""
    _, files = split_off_adapter(config)
    return _largest_rank(files) if files else None


def _largest_rank(files: ModelFiles) -> int:
    return max((module.rank for module in read_modules(read_adapter(files)).values()), default=0)


async def whole_outputs(deltas: Deltas) -> list[RequestOutput]:
    """Joins a stream's deltas, and returns the outputs in input order."""
    results: dict[str, RequestOutput] = {}
    async with aclosing(deltas):
        async for batch in deltas:
            for delta in batch:
                results[delta.request_id] = merge(results.get(delta.request_id), delta)
    return [results[str(position)] for position in range(len(results))]
