"""From a request to work for the engine. Whatever can be refused is refused here."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from jaxinfer.async_llm import AsyncLLM, Caller, Deltas, OnFinish
from jaxinfer.outputs import Prompt
from jaxinfer.server import options
from jaxinfer.server.choices import ChatChoice, Choice, CompletionChoice
from jaxinfer.server.errors import ApiError, blaming
from jaxinfer.server.prompts import Prompts
from jaxinfer.server.protocol import ChatRequest, CompletionRequest, Generation, Json
from jaxinfer.server.settings import MAX_OUTPUT_LOGPROBS, MAX_PROMPT_LOGPROBS, ServerSettings
from jaxinfer.server.tools import OPEN_TAG, CallReader, Tools

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """Who asks for a job, and whom to tell as its prompts finish."""

    caller: Caller
    on_finish: OnFinish


@dataclass
class Job:
    request: Generation
    deltas: Deltas
    new_choice: Callable[[], Choice]
    form_field: str  # the one that gives the output its form, if any


class Jobs:
    """Its methods block, so they run off the event loop."""

    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        self.prompts = Prompts(llm, settings.max_prompt_tokens)
        self._llm = llm
        self._logs_prompts = settings.enable_log_requests
        words = llm.vocabulary
        self._hides_tag = bool(words and OPEN_TAG in map(words.added.get, words.special))

    def completion(self, request: CompletionRequest, origin: Origin) -> Job:
        with blaming("prompt", CompletionRequest.model_fields):
            form_field, form = options.structure(request)
        scored = request.prompt_logprobs
        if request.echo and request.logprobs is not None:
            scored = max(scored or 0, request.logprobs)
        decided = {
            # The engine scores a prompt on the way to a token, so one is drawn and dropped.
            "max_tokens": 1 if request.max_tokens == 0 else request.max_tokens,
            "logprobs": request.logprobs,
            "prompt_logprobs": scored,
            "structured_outputs": form,
        }
        prompts = self.prompts.of_completion(request)
        deltas = self._start(request, prompts, decided, "prompt", form_field, origin)
        return Job(request, deltas, partial(CompletionChoice, self._llm, request), form_field)

    def chat(self, request: ChatRequest, origin: Origin) -> Job:
        with blaming("messages", ChatRequest.model_fields):
            if request.top_logprobs and not request.logprobs:
                raise ValueError("top_logprobs: it needs logprobs to be true")
            tools = Tools(request)
            form_field, form = options.structure(request, tools)
            checks = tools.checks()
        limit_field = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        decided = {
            "max_tokens": getattr(request, limit_field),
            "logprobs": request.top_logprobs if request.logprobs else None,
            "prompt_logprobs": request.prompt_logprobs,
            "structured_outputs": form,
        }
        prompt = self.prompts.of_conversation(request)
        if checks and not tools.are_forced:
            if not self.prompts.template_shows_tools:
                raise ApiError(
                    400,
                    "tools: the chat template ignores them, so the model cannot choose one. Force "
                    "a call with tool_choice, or start the server with another --chat-template",
                    "tools",
                )
            if self._hides_tag and not request.use_beam_search:
                decided["skip_special_tokens"] = False
        elif checks:
            decided["stop"] = []  # they are for text, and would cut the call short
        self.prompts.check_room(prompt, limit_field, decided["max_tokens"])
        self.prompts.check_room(prompt, "min_tokens", request.min_tokens)

        def new_choice() -> Choice:
            calls = CallReader(checks, tools.are_parallel) if checks else None
            return ChatChoice(self._llm, request, calls, _echoed(request))

        deltas = self._start(request, [prompt], decided, "messages", form_field, origin)
        return Job(request, deltas, new_choice, form_field)

    def _check_logprobs(self, request: Generation, prompts: list[Prompt], decided: Json) -> None:
        """They stay in memory until the request ends."""
        longest = options.max_tokens(request, self._llm.default_sampling, decided)
        read = sum(len(prompt.token_ids) for prompt in prompts) * request.n
        written = sum(longest or self._llm.longest_output(x) for x in prompts) * request.samples
        for top, tokens, limit, advice in (
            (decided["prompt_logprobs"], read, MAX_PROMPT_LOGPROBS, "send fewer prompt tokens"),
            (decided["logprobs"], written, MAX_OUTPUT_LOGPROBS, "lower max_tokens or n"),
        ):
            if top is not None and (count := tokens * (1 + top)) > limit:
                message = f"logprobs: that is up to {count}, and the limit is {limit}; {advice}"
                raise ApiError(400, message, "logprobs")

    def _start(
        self,
        request: Generation,
        prompts: list[Prompt],
        decided: Json,
        field: str,
        form_field: str,
        origin: Origin,
    ) -> Deltas:
        self._check_logprobs(request, prompts, decided)
        if self._logs_prompts:
            logger.info("prompts: %r", [prompt.text or prompt.token_ids for prompt in prompts])
        renamed = {"structured_outputs": form_field}
        renamed["beam_width"] = "best_of" if request.best_of else "n"
        prompts = [replace(prompt, cache_salt=request.cache_salt) for prompt in prompts]
        defaults = self._llm.default_sampling
        with blaming(field, type(request).model_fields, renamed):
            if request.use_beam_search:
                room = max(map(self._llm.longest_output, prompts))
                longest = options.max_tokens(request, defaults, decided) or room
                beams = options.beam_params(request, decided, longest)
                return self._llm.beam_search(
                    prompts, beams, request.n, origin.caller, origin.on_finish
                )
            params = options.sampling_params(request, defaults, decided)
            return self._llm.generate(
                prompts, params, request.stream, origin.caller, origin.on_finish
            )


def _echoed(request: ChatRequest) -> str:
    """As in vLLM, a chat echoes only the start of an answer."""
    last = request.messages[-1]
    if not request.echo or last.role != "assistant":
        return ""
    parts = last.content if isinstance(last.content, list) else [last.content or ""]
    return "\n".join(part if isinstance(part, str) else part["text"] for part in parts)
