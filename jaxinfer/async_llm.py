"""The Python API for asyncio programs."""

import asyncio
import atexit
import copy
import dataclasses
import itertools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Any, Literal, Self, get_args

from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.config.lora import LoRARequest
from jaxinfer.config.vllm_arguments import check_call_arguments
from jaxinfer.engine.background_engine import BackgroundEngine
from jaxinfer.engine.background_loop import EngineEnded
from jaxinfer.engine.request import Request
from jaxinfer.outputs import Prompt, RequestOutput, Stats, merge
from jaxinfer.scheduler.sequence import Caller
from jaxinfer.text.chat_template import template_and_options
from jaxinfer.text.messages import Conversation
from jaxinfer.utils.errors import brief, suggest

OutputKind = Literal["cumulative", "delta", "final_only"]
Outputs = AsyncGenerator[RequestOutput, None]


@dataclasses.dataclass
class _OpenRequest:
    request: Request | None = None  # It is None while the prompt is being tokenized.
    is_aborted: bool = False


class AsyncLLM:
    """A model on its devices, with a thread of its own. It takes the arguments of `LLM`."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        settings["model"] = model
        config = EngineConfig(**settings)
        if config.distributed:
            raise ValueError("AsyncLLM runs on one host; use LLM or `jaxinfer serve` on several")
        engine = BackgroundEngine(config)
        self._live_engine: BackgroundEngine | None = engine
        self._open: dict[str, _OpenRequest] = {}
        self._request_numbers = itertools.count()
        # With one worker, requests draw their seeds in the order of the calls, so a script repeats.
        self._preparer = ThreadPoolExecutor(1, thread_name_prefix="jaxinfer-prepare")
        self._thread = _start_thread(engine)
        self._stop = weakref.finalize(self, engine.loop.stop)

    @property
    def config(self) -> EngineConfig:
        """A copy of the settings in effect, with those that the model and the device decided."""
        return self._engine.config.model_copy(deep=True)

    def generate(
        self,
        prompt: str | Mapping[str, Any] | list[int] | Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        output_kind: OutputKind = "cumulative",
        **vllm_arguments: Any,
    ) -> Outputs:
        """Continues one prompt. It starts when it is first read, and is aborted when closed."""
        check_call_arguments("generate", vllm_arguments)
        read = partial(self._engine.read_prompt, prompt)
        return self._outputs(read, sampling_params, request_id, lora_request, priority, output_kind)

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        output_kind: OutputKind = "cumulative",
        chat_template: str | os.PathLike[str] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **vllm_arguments: Any,
    ) -> Outputs:
        """Answers one conversation, as `generate` continues a prompt."""
        check_call_arguments("chat", vllm_arguments)
        template, options = template_and_options(
            chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )
        read = partial(self._engine.tokenizer.encode_chat, messages, template, options)
        return self._outputs(read, sampling_params, request_id, lora_request, priority, output_kind)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """The reader gets a last output, whose unfinished samples have the reason `abort`."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if entry := self._open.get(name):
                entry.is_aborted = True
                if entry.request and self._live_engine:
                    self._live_engine.loop.abort([entry.request])

    async def warmup(self) -> None:
        """Compiles every step and sampler now, so that no later request waits for one."""
        await asyncio.to_thread(self._engine.warm_up)

    def stats(self) -> Stats:
        """They are as of the last step, so reading them never waits."""
        return self._engine.loop.stats

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._engine.tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        """What generation_config.json recommends; used when a call has no SamplingParams."""
        return self._engine.default_sampling.clone()

    def shutdown(self) -> None:
        """Ends the engine after its current step. It waits for that, except on an event loop."""
        self._live_engine = None
        self._stop()
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            self._thread.join()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.shutdown)

    @property
    def _engine(self) -> BackgroundEngine:
        if self._live_engine is None:
            raise EngineEnded("the engine has shut down")
        return self._live_engine

    async def _outputs(
        self,
        read: Callable[[], Prompt],
        params: SamplingParams | None,
        request_id: str | None,
        lora_request: LoRARequest | None,
        priority: int,
        kind: OutputKind,
    ) -> Outputs:
        engine = self._engine
        _check_options(lora_request, priority, kind)
        request_id = self._free_id(request_id)
        params = engine.default_sampling if params is None else params

        def prepare() -> Request:
            caller = Caller(priority=priority)
            adapter = engine.adapters.get(lora_request)
            return engine.make_requests([read()], params, kind != "final_only", caller, adapter)[0]

        entry = self._open[request_id] = _OpenRequest()
        try:
            events = asyncio.get_running_loop()
            request = entry.request = await events.run_in_executor(self._preparer, prepare)
            if entry.is_aborted:  # The stream below must first hand the request to the engine.
                events.call_soon(engine.loop.abort, [request])
            whole = None
            async with aclosing(engine.loop.stream([request])) as batches:
                async for (delta,) in batches:
                    delta.request_id = request_id
                    if delta.finished:  # The reader may use the id again, and never come back.
                        del self._open[request_id]
                    if kind == "delta":
                        yield delta
                        continue
                    whole = merge(whole, delta)
                    if whole.finished:
                        yield whole
                    elif kind == "cumulative":
                        yield _snapshot(whole)
        finally:
            if self._open.get(request_id) is entry:
                del self._open[request_id]

    def _free_id(self, given: str | None) -> str:
        if given is None:
            names = (f"request-{number}" for number in self._request_numbers)
            return next(name for name in names if name not in self._open)
        if not isinstance(given, str):
            raise ValueError(f"request_id should be text, not {brief(given)}")
        if given in self._open:
            raise ValueError(f"request_id {brief(given)} is in use by a request that is running")
        return given


def _check_options(lora_request: object, priority: object, kind: object) -> None:
    if not isinstance(lora_request, LoRARequest | None):
        raise ValueError(f"lora_request should be one LoRARequest, not {brief(lora_request)}")
    if not isinstance(priority, int):
        raise ValueError(f"priority should be an integer, not {brief(priority)}")
    if kind not in (kinds := get_args(OutputKind)):
        raise ValueError(f"output_kind: {brief(kind)} is not known; {suggest(kind, kinds)}")


def _snapshot(whole: RequestOutput) -> RequestOutput:
    """`merge` extends the lists in place, and an output that was handed out must not change."""
    samples = [
        dataclasses.replace(
            sample, token_ids=list(sample.token_ids), logprobs=copy.copy(sample.logprobs)
        )
        for sample in whole.outputs
    ]
    return dataclasses.replace(whole, outputs=samples)


def _start_thread(engine: BackgroundEngine) -> threading.Thread:
    """The thread cannot keep the program alive, and is joined at exit, since XLA may crash if the
    interpreter ends during a step."""

    def run() -> None:
        try:
            engine.run()
        finally:
            atexit.unregister(stop_and_join)

    def stop_and_join() -> None:
        engine.loop.stop()
        thread.join()

    thread = threading.Thread(target=run, name="jaxinfer-engine", daemon=True)
    atexit.register(stop_and_join)
    thread.start()
    return thread
