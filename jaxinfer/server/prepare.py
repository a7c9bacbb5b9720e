"""Turning a request into a call of the engine. Whatever can be refused is refused here."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from jaxinfer.config.sampling import ALL_LOGPROBS
from jaxinfer.config.structured_outputs import StructuredOutputsParams
from jaxinfer.engine.background_engine import Adapter, BackgroundEngine, Caller, Deltas, OnFinish
from jaxinfer.outputs import Prompt
from jaxinfer.server import options
from jaxinfer.server.choices import ChatChoice, Choice, CompletionChoice
from jaxinfer.server.errors import as_bad_request
from jaxinfer.server.output_size import OutputSize
from jaxinfer.server.prompts import PromptEncoder
from jaxinfer.server.protocol import ChatRequest, CompletionRequest, GenerationRequest, Json
from jaxinfer.server.settings import ServerSettings
from jaxinfer.server.tools import Tools

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RequestOrigin:
    """Who sent a request, the callback for when each of its prompts finishes, and its adapter."""

    caller: Caller
    on_finish: OnFinish
    adapter: Adapter | None


@dataclass
class PreparedRequest:
    """A request that passed every check, with the stream of its output."""

    request: GenerationRequest
    deltas: Deltas
    new_choice: Callable[[], Choice]
    constraint_field: str  # the request field that constrains the output, if any


class RequestPreparer:
    """Tokenizes and checks requests. Its methods block, so they run off the event loop."""

    def __init__(self, llm: BackgroundEngine, settings: ServerSettings) -> None:
        self.prompts = PromptEncoder(llm, settings.max_prompt_tokens)
        self._llm = llm
        self._output_size = OutputSize(llm, settings.max_logprobs)
        self._logs_prompts = settings.enable_log_requests

    def completion(self, request: CompletionRequest, origin: RequestOrigin) -> PreparedRequest:
        with as_bad_request("prompt", CompletionRequest.model_fields):
            constraint_field, constraint = options.output_constraint(request)
        prompt_logprobs = request.prompt_logprobs
        if request.echo and request.logprobs is not None:
            counts = prompt_logprobs or 0, request.logprobs
            prompt_logprobs = ALL_LOGPROBS if ALL_LOGPROBS in counts else max(counts)
        overrides = {
            # The engine scores a prompt on the way to a token, so one is sampled and dropped.
            "max_tokens": 1 if request.max_tokens == 0 else request.max_tokens,
            "logprobs": request.logprobs,
            "prompt_logprobs": prompt_logprobs,
            "structured_outputs": constraint,
        }
        prompts = self.prompts.encode_completion(request)
        deltas = self._start(request, prompts, overrides, "prompt", constraint_field, origin)
        new_choice = partial(CompletionChoice, self._llm, request)
        return PreparedRequest(request, deltas, new_choice, constraint_field)

    def chat(self, request: ChatRequest, origin: RequestOrigin) -> PreparedRequest:
        with as_bad_request("messages", ChatRequest.model_fields):
            if request.top_logprobs and not request.logprobs:
                raise ValueError("top_logprobs: it needs logprobs to be true")
            tools = Tools(request, self._llm)
            constraint_field, constraint = options.output_constraint(request)
        limit_field = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        overrides = {
            "max_tokens": getattr(request, limit_field),
            "logprobs": request.top_logprobs if request.logprobs else None,
            "prompt_logprobs": request.prompt_logprobs,
            "structured_outputs": constraint,
            "stop_in_reasoning": request.stop_in_reasoning,
            "thinking_token_budget": self._thinking_budget(request),
        }
        prompt = self.prompts.encode_conversation(request)
        if tools.by_name:
            prompt = self._with_tools(request, prompt, tools, constraint, constraint_field)
        if prompt.call_grammar:
            constraint_field = "tools"
            overrides["structured_outputs"] = None
        if tools.are_forced:
            # Stop strings are meant for text, and would cut a forced call short.
            overrides["stop"] = []
        self.prompts.check_room(prompt, limit_field, overrides["max_tokens"])
        self.prompts.check_room(prompt, "min_tokens", request.min_tokens)

        new_choice = partial(ChatChoice, self._llm, request, tools, _echoed_text(request))
        deltas = self._start(request, [prompt], overrides, "messages", constraint_field, origin)
        return PreparedRequest(request, deltas, new_choice, constraint_field)

    def _thinking_budget(self, request: ChatRequest) -> int | None:
        """Not every template can turn thinking off, but a budget always does."""
        if request.thinking_token_budget is not None or request.use_beam_search:
            return request.thinking_token_budget
        can_think = self._llm.config.reasoning_parser != "none"
        return 0 if can_think and request.reasoning_effort == "none" else None

    def _with_tools(
        self,
        request: ChatRequest,
        prompt: Prompt,
        tools: Tools,
        answer_form: StructuredOutputsParams | None,
        field: str,
    ) -> Prompt:
        if not tools.are_forced:
            tools.require_a_known_format()
        grammar = None
        if tools.are_forced or answer_form:
            with as_bad_request("tools", ChatRequest.model_fields):
                if request.use_beam_search:
                    raise ValueError("use_beam_search: it cannot give an output a form")
                grammar = tools.grammar(answer_form, field)
        visible_ids = frozenset(self._llm.tokenizer.call_markers.values())
        return replace(prompt, visible_ids=visible_ids, call_grammar=grammar)

    def _start(
        self,
        request: GenerationRequest,
        prompts: list[Prompt],
        overrides: Json,
        field: str,
        constraint_field: str,
        origin: RequestOrigin,
    ) -> Deltas:
        """Hand the prompts to the engine. An error is about `field` unless it names another."""
        self._output_size.check(request, prompts, overrides)
        if self._logs_prompts:
            logger.info("prompts: %r", [prompt.text or prompt.token_ids for prompt in prompts])
        renamed = {"structured_outputs": constraint_field}
        renamed["beam_width"] = "best_of" if request.best_of else "n"
        prompts = [replace(prompt, cache_salt=request.cache_salt) for prompt in prompts]
        defaults = self._llm.default_sampling
        with as_bad_request(field, type(request).model_fields, renamed):
            if request.use_beam_search:
                room = max(map(self._llm.longest_output, prompts))
                max_tokens = options.max_tokens(request, defaults, overrides) or room
                beams = options.beam_params(request, overrides, max_tokens)
                return self._llm.beam_search(
                    prompts, beams, request.n, origin.caller, origin.on_finish, origin.adapter
                )
            params = options.sampling_params(request, defaults, overrides)
            requests = self._llm.make_requests(
                prompts, params, request.stream, origin.caller, origin.adapter
            )
            return self._llm.loop.stream(requests, origin.on_finish)


def _echoed_text(request: ChatRequest) -> str:
    """As in vLLM, a chat echoes only the start of an answer."""
    last = request.messages[-1]
    if not request.echo or last.role != "assistant":
        return ""
    parts = last.content if isinstance(last.content, list) else [last.content or ""]
    return "\n".join(part if isinstance(part, str) else part["text"] for part in parts)
