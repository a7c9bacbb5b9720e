"""A job's output as one JSON body, or as server-sent events."""

import asyncio
import json
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing

from jaxinfer.async_llm import EngineEnded, whole_outputs
from jaxinfer.outputs import CompletionOutput, RequestOutput
from jaxinfer.server.choices import Choice
from jaxinfer.server.errors import ApiError
from jaxinfer.server.jobs import Job
from jaxinfer.server.metrics import Metrics
from jaxinfer.server.protocol import ChatRequest, Json

logger = logging.getLogger(__name__)

_FORM_ERROR = "structured_outputs"
# Past this many logprobs, a body is written off the event loop.
_MANY_LOGPROBS = 256


class Reply:
    def __init__(
        self, job: Job, model: str, metrics: Metrics, arrived: float, hides_causes: bool
    ) -> None:
        self._job = job
        self._request = job.request
        self._metrics = metrics
        self._arrived = arrived
        self._hides_causes = hides_causes
        prefix, kind = "cmpl", "text_completion"
        if isinstance(job.request, ChatRequest):
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * job.request.stream
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._choices: dict[int, Choice] = defaultdict(job.new_choice)
        self._prompts: dict[str, tuple[int, int]] = {}  # each one's tokens, and those cached
        self._completion_tokens = self._finished = 0

    def record_end(self, prompts: int) -> None:
        self._metrics.duration.observe(time.monotonic() - self._arrived)
        self._metrics.finished.labels("abort").inc(prompts * self._request.n - self._finished)

    async def whole(self) -> str:
        results = await whole_outputs(self._job.deltas)

        def write() -> str:
            return _dump(self._head | {"choices": self._take(results), "usage": self._usage()})

        return await asyncio.to_thread(write) if _is_heavy(results) else write()

    async def events(self) -> AsyncGenerator[str, None]:
        """The status has been sent, so a failure is an event."""
        options = self._request.stream_options
        if isinstance(self._request, ChatRequest):
            # OpenAI's client needs the choices to begin in order.
            delta = {"role": "assistant", "content": None if self._request.tools else ""}
            opening = {"delta": delta, "logprobs": None, "finish_reason": None}
            yield self._as_events([{"index": n} | opening for n in range(self._request.n)])
        try:
            async with aclosing(self._job.deltas) as deltas:
                async for news in deltas:
                    if not self._prompts:
                        self._metrics.first_token.observe(time.monotonic() - self._arrived)
                    heavy = _is_heavy(news, with_prompts=not self._completion_tokens)
                    text = await asyncio.to_thread(self._chunks, news) if heavy else None
                    if text := self._chunks(news) if text is None else text:
                        yield text
            if options.include_usage:
                yield _event(self._head | {"choices": [], "usage": self._usage()})
        except EngineEnded as error:
            yield _event(ApiError(503, str(error)).body())
        except ApiError as error:
            yield _event(error.body())
        yield "data: [DONE]\n\n"

    def _chunks(self, news: list[RequestOutput]) -> str:
        return self._as_events(self._take(news))

    def _as_events(self, choices: list[Json]) -> str:
        options, usage = self._request.stream_options, {}
        if options.include_usage:
            usage["usage"] = self._usage() if options.continuous_usage_stats else None
        return "".join(_event(self._head | {"choices": [choice]} | usage) for choice in choices)

    def _take(self, results: list[RequestOutput]) -> list[Json]:
        choices = []
        for result in results:
            self._prompts[result.request_id] = (
                len(result.prompt_token_ids),
                result.num_cached_tokens,
            )
            for sample in map(self._checked, result.outputs):
                index = int(result.request_id) * self._request.n + sample.index
                self._completion_tokens += len(sample.token_ids)
                if choice := self._choices[index].add(result, sample):
                    choices.append({"index": index} | choice)
        return choices

    def _checked(self, sample: CompletionOutput) -> CompletionOutput:
        if sample.finish_reason:
            self._metrics.finished.labels(sample.finish_reason).inc()
            self._finished += 1
        if sample.error and sample.error.startswith(_FORM_ERROR):
            field = self._job.form_field
            raise ApiError(400, field + sample.error.removeprefix(_FORM_ERROR), field)
        if sample.error and self._hides_causes:
            # A step fails all of its samples with one message, which may quote another client's.
            logger.error("%s failed: %s", self._head["id"], sample.error)
            raise ApiError(
                500, f"a sample failed; the server's log says why, under {self._head['id']}"
            )
        if sample.error:
            raise ApiError(500, sample.error)
        if self._request.max_tokens == 0:
            return CompletionOutput(sample.index, finish_reason="length")
        return sample

    def _usage(self) -> Json:
        prompt, cached = map(sum, zip((0, 0), *self._prompts.values(), strict=True))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _is_heavy(results: list[RequestOutput], with_prompts: bool = True) -> bool:
    counts = (
        len(sample.logprobs or ()) + with_prompts * len(result.prompt_logprobs or ())
        for result in results
        for sample in result.outputs
    )
    return sum(counts) > _MANY_LOGPROBS


def _event(value: Json) -> str:
    return f"data: {_dump(value)}\n\n"


def _dump(value: Json) -> str:
    """In ASCII, since some clients also end a line at U+2028 and its like."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
