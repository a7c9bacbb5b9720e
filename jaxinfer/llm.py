"""The blocking Python API."""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cache
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from jaxinfer.checkpoint.adapters.adapter import Adapter
from jaxinfer.config import BeamSearchParams, EngineConfig, SamplingParams
from jaxinfer.config.lora import LoRARequest
from jaxinfer.config.vllm_arguments import check_call_arguments
from jaxinfer.engine.beam_search import BeamSearchRequest, as_beam_search_output
from jaxinfer.engine.input_processor import is_token_list
from jaxinfer.engine.request import Request
from jaxinfer.engine.residency import TAGS, WEIGHTS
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
from jaxinfer.text.chat_template import template_and_options
from jaxinfer.text.harmony.prompt import PromptChannel
from jaxinfer.text.messages import Conversation
from jaxinfer.text.prompt_thought import PromptThought
from jaxinfer.utils.errors import brief, check_each

logger = logging.getLogger(__name__)

PromptInput = str | Mapping[str, Any] | list[int] | Prompt
Params = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
AnyRequest = TypeVar("AnyRequest", bound=Request)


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
        self._adapters = started.adapters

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
        lora_request: LoRARequests = None,
        **vllm_arguments: Any,
    ) -> list[RequestOutput]:
        """Continues one prompt or several, and returns the outputs in input order."""
        check_call_arguments("generate", vllm_arguments)
        items = _as_list(prompts, is_one=_is_prompt)
        read = self._input_processor.read_prompt
        return self._run(self._requests(items, read, sampling_params, lora_request), use_tqdm)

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
        lora_request: LoRARequests = None,
        **vllm_arguments: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation or several, and returns the outputs in input order."""
        check_call_arguments("chat", vllm_arguments)
        template, options = template_and_options(
            chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )

        def read(conversation: Conversation) -> Prompt:
            return self._input_processor.tokenizer.encode_chat(conversation, template, options)

        items = _as_list(messages, is_one=lambda value: _is_chat(value) or _is_prompt(value))
        return self._run(self._requests(items, read, sampling_params, lora_request), use_tqdm)

    def stream(
        self,
        prompts: PromptInput | Conversation | Iterable[PromptInput | Conversation],
        sampling_params: Params = None,
        *,
        lora_request: LoRARequests = None,
    ) -> Generator[RequestOutput, None, None]:
        """Yields what is new as it comes. `request_id` is the input's position, as text.

        Takes prompts and conversations. Closing the iterator aborts what is unfinished.
        """

        def read(item: Any) -> Prompt:
            if _is_chat(item):
                return self._input_processor.tokenizer.encode_chat(item)
            return self._input_processor.read_prompt(item)

        items = _as_list(prompts, is_one=lambda value: _is_chat(value) or _is_prompt(value))
        requests = self._requests(items, read, sampling_params, lora_request)
        return self._engine.run(_by_adapter(requests))

    def beam_search(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        params: BeamSearchParams,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        **vllm_arguments: Any,
    ) -> list[BeamSearchOutput]:
        """The likeliest continuations of one prompt or several, in input order."""
        check_call_arguments("beam_search", vllm_arguments)
        items = _as_list(prompts, is_one=_is_prompt)
        caller = Caller()

        def make_search(item: PromptInput, adapter: Adapter | None) -> BeamSearchRequest:
            prompt = self._input_processor.read_prompt(item)
            return self._input_processor.make_beam_search("", prompt, params, caller, adapter)

        with self._engine.checking_input():
            self._engine.residency.require_ready()
            if not isinstance(params, BeamSearchParams):
                raise ValueError(f"expected BeamSearchParams, not {brief(params)}")
            searches = check_each(make_search, items, self._adapters_for(lora_request, items))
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
        """Swaps in all or some of the weights, or an adapter, without compiling.

        The arrays of a pytree or a Flax NNX state have the names and shapes of
        `jaxinfer.nnx.Decoder`, or of transformers. An adapter is a `Decoder`'s, or a folder that
        PEFT saved, and applies to every later request that names none.
        """
        # It imports Flax NNX, which most programs never need.
        from jaxinfer.checkpoint.pytrees import read_pytree, split_adapter

        layout = self._engine.layout
        adapter = self._adapters.default
        sources = None
        with self._engine.checking_input(), plain_jax():
            if isinstance(params, str | os.PathLike):
                params, adapter = None, self._adapters.from_folder(os.fspath(params))
            else:
                params, arrays = split_adapter(params)
                adapter = self._adapters.from_arrays(arrays) if arrays else adapter
            if params is not None or not adapter:
                if self._checkpoint.quantization:
                    raise ValueError("update_weights can give a quantized model only an adapter")
                sources = read_pytree(params, layout.spec, self._checkpoint.family, layout.meshes)
                self._adapters.check_update(sources.by_name, adapter)
                if adapter and adapter is self._adapters.default:
                    logger.warning("the engine's adapter stays on top of the new weights")
        self._engine.agree({"the call": "update_weights", "adapter": adapter and adapter.digest})
        if sources:
            self._engine.wake_up([WEIGHTS], self._checkpoint.load)
            self._engine.update_weights(sources)
            self._adapters.on_update(sources.by_name)
        self._adapters.default = adapter

    def sleep(self, level: int = 1) -> None:
        """Frees the KV cache. Level 1 moves the weights to the host, and level 2 drops them."""
        with self._engine.checking_input():
            if level not in (0, 1, 2):
                raise ValueError(f"level should be 0, 1 or 2, not {brief(level)}")
        self._engine.agree({"the call": "sleep", "level": level})
        self._engine.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Undoes `sleep`, for the "weights", the "kv_cache" or both."""
        tags = list(TAGS) if tags is None else [tags] if isinstance(tags, str) else list(tags)
        with self._engine.checking_input():
            if unknown := [tag for tag in tags if tag not in TAGS]:
                raise ValueError(f"the tags are {' and '.join(TAGS)}, not {brief(unknown[0])}")
        self._engine.agree({"the call": "wake_up", "tags": tags})
        self._engine.wake_up(tags, self._checkpoint.load)

    def is_sleeping(self) -> bool:
        return bool(self._engine.residency.asleep)

    def stats(self) -> Stats:
        return self._engine.stats()

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._input_processor.tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        """What generation_config.json recommends; used when a call has no SamplingParams."""
        return self._checkpoint.default_sampling()

    def _requests(
        self, items: list[Any], read: Callable[[Any], Prompt], given: Params, lora: LoRARequests
    ) -> list[SamplingRequest]:
        with self._engine.checking_input():
            self._engine.residency.require_ready()
            checked = self._checked(items, read, given)
            adapters = self._adapters_for(lora, items)
        caller = Caller()
        return [
            self._input_processor.make_request(str(position), *pair, caller, adapter)
            for position, (pair, adapter) in enumerate(zip(checked, adapters, strict=True))
        ]

    def _adapters_for(self, given: LoRARequests, items: list[Any]) -> list[Adapter | None]:
        if not isinstance(given, list | tuple):
            return [self._adapters.get(given)] * len(items)  # type: ignore[arg-type]
        if len(given) != len(items):
            raise ValueError(f"there are {len(given)} lora_requests for {len(items)} prompts")
        get_once = cache(self._adapters.get)
        return check_each(
            lambda own: get_once(own) if isinstance(own, LoRARequest) else self._adapters.get(own),
            given,
        )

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
        with progress, closing(self._engine.run(_by_adapter(requests))) as deltas:
            for delta, sample in finished_samples(deltas):
                results[delta.request_id] = delta
                samples[delta.request_id, sample.index] = sample
                progress.update()
        for request in requests:
            results[request.id].outputs = [samples[request.id, n] for n in range(request.params.n)]
        return [results[request.id] for request in requests]


def _by_adapter(requests: list[AnyRequest]) -> list[AnyRequest]:
    """Requests start in order, and one whose adapter finds no free slot holds up all the rest."""
    first_seen: dict[object, int] = {}
    return sorted(requests, key=lambda own: first_seen.setdefault(own.adapter, len(first_seen)))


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
