"""Writing a request's output as one JSON body, or as server-sent events."""

import asyncio
import json
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing

from jaxinfer.config.sampling import ALL_LOGPROBS
from jaxinfer.engine.background_engine import EngineEnded, whole_outputs
from jaxinfer.outputs import CompletionOutput, RequestOutput
from jaxinfer.server.choices import Choice
from jaxinfer.server.errors import ApiError
from jaxinfer.server.metrics import Metrics
from jaxinfer.server.prepare import PreparedRequest
from jaxinfer.server.protocol import ChatRequest, Json

logger = logging.getLogger(__name__)

_CONSTRAINT_ERROR = "structured_outputs"
_ALL_BANNED_ERROR = "every token is banned"  # The request is at fault, so a retry cannot help.
# Past this many logprobs, or with hidden states, a body is written off the event loop.
_MANY_LOGPROBS = 256


class Reply:
    """The response to one request, with its usage counts and metrics."""

    def __init__(
        self,
        prepared: PreparedRequest,
        model: str,
        metrics: Metrics,
        arrival_time: float,
        hide_error_details: bool,
    ) -> None:
        self._prepared = prepared
        self._request = prepared.request
        self._metrics = metrics
        self._arrival_time = arrival_time
        self._hide_error_details = hide_error_details
        prefix = "cmpl"
        object_name = "text_completion"
        if isinstance(prepared.request, ChatRequest):
            prefix = "chatcmpl"
            object_name = "chat.completion.chunk" if prepared.request.stream else "chat.completion"
        self._common_fields = {
            "id": f"{prefix}-{prepared.request.request_id or uuid.uuid4().hex}",
            "object": object_name,
            "created": int(time.time()),
            "model": model,
        }
        self._choices: dict[int, Choice] = defaultdict(prepared.new_choice)
        # For each prompt, the number of its tokens, and of those that the prefix cache had.
        self._prompt_usage: dict[str, tuple[int, int]] = {}
        self._completion_tokens = 0
        self._reasoning_tokens: dict[int, int] = {}  # By choice, for those that think.
        self._num_finished = 0

    def record_end(self, num_prompts: int) -> None:
        """Record the request's duration, and count its unfinished samples as aborted."""
        self._metrics.duration.observe(time.monotonic() - self._arrival_time)
        num_unfinished = num_prompts * self._request.n - self._num_finished
        self._metrics.finished.labels("abort").inc(num_unfinished)

    async def as_json(self) -> str:
        results = await whole_outputs(self._prepared.deltas)

        def write() -> str:
            choices = self._to_choices(results)
            return _dump(self._common_fields | {"choices": choices, "usage": self._usage()})

        return await asyncio.to_thread(write) if self._is_large(results) else write()

    async def events(self) -> AsyncGenerator[str, None]:
        """Yield server-sent events. The status has been sent, so a failure is an event too."""
        options = self._request.stream_options
        if isinstance(self._request, ChatRequest):
            # OpenAI's client needs the choices to begin in order.
            delta = {"role": "assistant", "content": None if self._request.tools else ""}
            opening = {"delta": delta, "logprobs": None, "finish_reason": None}
            yield self._choices_as_events([{"index": n} | opening for n in range(self._request.n)])
        try:
            async with aclosing(self._prepared.deltas) as deltas:
                async for new_outputs in deltas:
                    if not self._prompt_usage:
                        self._metrics.first_token.observe(time.monotonic() - self._arrival_time)
                    if self._is_large(new_outputs):
                        text = await asyncio.to_thread(self._outputs_as_events, new_outputs)
                    else:
                        text = self._outputs_as_events(new_outputs)
                    if text:
                        yield text
            if options.include_usage:
                yield _event(self._common_fields | {"choices": [], "usage": self._usage()})
        except EngineEnded as error:
            yield _event(ApiError(503, str(error)).body())
        except ApiError as error:
            yield _event(error.body())
        yield "data: [DONE]\n\n"

    def _is_large(self, results: list[RequestOutput]) -> bool:
        request = self._request
        counts = request.logprobs, request.prompt_logprobs, getattr(request, "top_logprobs", 0)
        if request.hidden_states or ALL_LOGPROBS in counts:
            return True
        return _has_many_logprobs(results, with_prompts=not self._completion_tokens)

    def _outputs_as_events(self, new_outputs: list[RequestOutput]) -> str:
        return self._choices_as_events(self._to_choices(new_outputs))

    def _choices_as_events(self, choices: list[Json]) -> str:
        options = self._request.stream_options
        usage = {}
        if options.include_usage:
            usage["usage"] = self._usage() if options.continuous_usage_stats else None
        return "".join(
            _event(self._common_fields | {"choices": [choice]} | usage) for choice in choices
        )

    def _to_choices(self, results: list[RequestOutput]) -> list[Json]:
        choices = []
        for result in results:
            self._prompt_usage[result.request_id] = (
                len(result.prompt_token_ids),
                result.num_cached_tokens,
            )
            for sample in map(self._record_and_check, result.outputs):
                index = int(result.request_id) * self._request.n + sample.index
                self._completion_tokens += len(sample.token_ids)
                if sample.num_reasoning_tokens:
                    self._reasoning_tokens[index] = sample.num_reasoning_tokens
                if choice := self._choices[index].add(result, sample):
                    choices.append({"index": index} | choice)
        return choices

    def _record_and_check(self, sample: CompletionOutput) -> CompletionOutput:
        """Count a finished sample in the metrics, and raise if it failed."""
        if sample.finish_reason:
            self._metrics.finished.labels(sample.finish_reason).inc()
            self._num_finished += 1
        if sample.error and sample.error.startswith(_CONSTRAINT_ERROR):
            field = self._prepared.constraint_field
            raise ApiError(400, field + sample.error.removeprefix(_CONSTRAINT_ERROR), field)
        if sample.error and sample.error.startswith(_ALL_BANNED_ERROR):
            raise ApiError(400, sample.error)
        if sample.error and self._hide_error_details:
            # A step fails all of its samples with one message, which may quote another client's.
            reply_id = self._common_fields["id"]
            logger.error("%s failed: %s", reply_id, sample.error)
            raise ApiError(500, f"a sample failed; the server's log says why, under {reply_id}")
        if sample.error:
            raise ApiError(500, sample.error)
        if self._request.max_tokens == 0:
            return CompletionOutput(sample.index, finish_reason="length")
        return sample

    def _usage(self) -> Json:
        prompt = sum(num_tokens for num_tokens, _ in self._prompt_usage.values())
        cached = sum(num_cached for _, num_cached in self._prompt_usage.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": sum(self._reasoning_tokens.values())},
        }


def _has_many_logprobs(results: list[RequestOutput], with_prompts: bool) -> bool:
    counts = (
        len(sample.logprobs or ()) + with_prompts * len(result.prompt_logprobs or ())
        for result in results
        for sample in result.outputs
    )
    return sum(counts) > _MANY_LOGPROBS


def _event(value: Json) -> str:
    return f"data: {_dump(value)}\n\n"


def _dump(value: Json) -> str:
    """Serialize in ASCII, since some clients also end a line at U+2028 and the like."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
