"""The blocking Python API."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Self

from tqdm.auto import tqdm

from jaxinfer.checkpoint.pytrees import read_pytree
from jaxinfer.config import BeamSearchParams, EngineConfig, SamplingParams
from jaxinfer.engine.beam_search import BeamSearchRequest, as_beam_search_output
from jaxinfer.engine.input_processor import is_token_list
from jaxinfer.engine.samples import SamplingRequest
from jaxinfer.engine.startup import Started, start
from jaxinfer.outputs import (
    BeamSearchOutput,
    CompletionOutput,
    Prompt,
    RequestOutput,
    Stats,
    finished_samples,
)
from jaxinfer.runner.devices import plain_jax
from jaxinfer.scheduler.sequence import Caller
from jaxinfer.text.harmony.prompt import PromptChannel
from jaxinfer.text.messages import Conversation
from jaxinfer.text.prompt_thought import PromptThought
from jaxinfer.utils.errors import brief, check_each

PromptInput = str | Mapping[str, Any] | list[int] | Prompt
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model on its devices. The keyword arguments are the fields of `EngineConfig`."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        settings["model"] = model
        self._adopt(start(EngineConfig(**settings)))

    @classmethod
    def from_started(cls, started: Started) -> Self:
        """For `verify` and `bench`, which start an engine themselves to see its parts."""
        llm = cls.__new__(cls)
        llm._adopt(started)
        return llm

    def _adopt(self, started: Started) -> None:
        self._config = started.config
        self._checkpoint = started.checkpoint
        self._input_processor = started.input_processor
        self._engine = started.engine

    @property
    def config(self) -> EngineConfig:
        """A copy of the settings in effect, with those that the model and the device decided."""
        return self._config.model_copy(deep=True)

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continues one prompt or several, and returns the outputs in input order."""
        items = _as_list(prompts, is_one=_is_prompt)
        return self._run(
            self._requests(items, self._input_processor.read_prompt, sampling_params), use_tqdm
        )

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | os.PathLike[str] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or several, and returns the outputs in input order."""
        if not isinstance(chat_template, str | os.PathLike | None):
            raise ValueError(f"chat_template should be text or a path, not {brief(chat_template)}")
        template = None if chat_template is None else os.fspath(chat_template)
        options = {
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }

        def read(conversation: Conversation) -> Prompt:
            return self._input_processor.tokenizer.encode_chat(conversation, template, options)

        items = _as_list(messages, is_one=lambda value: _is_chat(value) or _is_prompt(value))
        return self._run(self._requests(items, read, sampling_params), use_tqdm)

    def stream(
        self,
        prompts: PromptInput | Conversation | Iterable[PromptInput | Conversation],
        sampling_params: Params = None,
    ) -> Generator[RequestOutput, None, None]:
        """Yields what is new as it comes. `request_id` is the input's position, as text.

        Takes prompts and conversations. Closing the iterator aborts what is unfinished.
        """

        def read(item: Any) -> Prompt:
            if _is_chat(item):
                return self._input_processor.tokenizer.encode_chat(item)
            return self._input_processor.read_prompt(item)

        items = _as_list(prompts, is_one=lambda value: _is_chat(value) or _is_prompt(value))
        return self._engine.run(self._requests(items, read, sampling_params))

    def beam_search(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        params: BeamSearchParams,
        *,
        use_tqdm: bool = True,
    ) -> list[BeamSearchOutput]:
        """The likeliest continuations of one prompt or several, in input order."""
        items = _as_list(prompts, is_one=_is_prompt)
        caller = Caller()

        def make_search(item: PromptInput) -> BeamSearchRequest:
            prompt = self._input_processor.read_prompt(item)
            return self._input_processor.make_beam_search("", prompt, params, caller)

        with self._engine.checking_input():
            if not isinstance(params, BeamSearchParams):
                raise ValueError(f"expected BeamSearchParams, not {brief(params)}")
            searches = check_each(make_search, items)
        outputs = []
        with tqdm(total=len(items), unit="prompt", disable=not use_tqdm, smoothing=0) as progress:
            for wave in self._engine.in_waves(searches):
                for position, search in enumerate(wave):
                    search.id = str(position)
                with closing(self._engine.run(wave)) as deltas:
                    results = {delta.request_id: delta for delta in deltas}
                outputs += [as_beam_search_output(results[search.id], params) for search in wave]
                progress.update(len(wave))
        return outputs

    def tokenize(self, prompt: str | Conversation, *, answer_prefix: str = "") -> Prompt:
        """The tokens that text or a conversation would be run as, even if they are too many.

        `answer_prefix` follows the prompt and its chat template, for the model to continue.
        """
        return self._input_processor.tokenizer.encode_any(prompt, answer_prefix)

    def thought_after(self, prompt: Prompt) -> PromptThought | PromptChannel | None:
        """None if no thought can follow the prompt. Else `is_open` says whether it starts one."""
        return self._input_processor.tokenizer.thought_after(prompt.token_ids)

    def reset_prefix_cache(self) -> None:
        """Makes later requests compute their prompts afresh."""
        self._engine.forget_prefixes()

    def warmup(self, *, use_tqdm: bool = True) -> None:
        """Compiles every step and sampler now, so that no later request waits for one."""
        self._engine.warm_up(use_tqdm)

    def update_weights(self, params: Any) -> None:
        """Swaps in a pytree or a Flax NNX state, without compiling, and clears the prefix cache.

        The arrays have the names and shapes of `jaxinfer.nnx.Decoder`, or of transformers.
        """
        layout = self._engine.layout
        with self._engine.checking_input(), plain_jax():
            if self._checkpoint.quantization:
                raise ValueError("update_weights needs a model that is not quantized")
            sources = read_pytree(params, layout.spec, self._checkpoint.family, layout.meshes)
        self._engine.update_weights(sources)

    def stats(self) -> Stats:
        return self._engine.stats()

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._input_processor.tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        """What generation_config.json recommends; used when a call has no SamplingParams."""
        return self._checkpoint.default_sampling()

    def _requests(
        self, items: list[Any], read: Callable[[Any], Prompt], given: Params
    ) -> list[SamplingRequest]:
        with self._engine.checking_input():
            checked = self._checked(items, read, given)
        make_request = partial(self._input_processor.make_request, caller=Caller())
        return [make_request(str(n), *pair) for n, pair in enumerate(checked)]

    def _checked(
        self, items: list[Any], read: Callable[[Any], Prompt], given: Params
    ) -> list[tuple[Prompt, SamplingParams]]:
        given = self.get_default_sampling_params() if given is None else given
        params: list[Any] = list(given) if isinstance(given, list | tuple) else [given] * len(items)
        if len(params) != len(items):
            raise ValueError(f"there are {len(params)} SamplingParams for {len(items)} prompts")

        def check(item: Any, item_params: SamplingParams) -> tuple[Prompt, SamplingParams]:
            prompt = read(item)
            return prompt, self._input_processor.check(prompt, item_params)

        return check_each(check, items, params)

    def _run(self, requests: list[SamplingRequest], use_tqdm: bool) -> list[RequestOutput]:
        for request in requests:
            request.reports_each_token = False
        total = sum(request.params.n for request in requests)
        progress = tqdm(total=total, unit="sample", disable=not use_tqdm, smoothing=0)
        results: dict[str, RequestOutput] = {}
        samples: dict[tuple[str, int], CompletionOutput] = {}
        with progress, closing(self._engine.run(requests)) as deltas:
            for delta, sample in finished_samples(deltas):
                results[delta.request_id] = delta
                samples[delta.request_id, sample.index] = sample
                progress.update()
        for request in requests:
            results[request.id].outputs = [samples[request.id, n] for n in range(request.params.n)]
        return [results[request.id] for request in requests]


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str | bytes | Mapping | Prompt) or is_token_list(value)


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and ("role" in first or "content" in first)


def _as_list(value: Any, is_one: Callable[[Any], bool]) -> list[Any]:
    if is_one(value):
        return [value]
    if not isinstance(value, Iterable):
        raise ValueError(f"expected a prompt or a list of them, not {brief(value)}")
    return list(value)
