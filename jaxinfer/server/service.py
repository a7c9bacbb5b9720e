"""Takes a request in, if there is room, and sees it through."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, contextmanager

from fastapi.responses import Response, StreamingResponse

from jaxinfer.async_llm import AsyncLLM
from jaxinfer.server.errors import ApiError
from jaxinfer.server.jobs import Job, Jobs
from jaxinfer.server.metrics import Metrics
from jaxinfer.server.protocol import Body, Generation
from jaxinfer.server.reply import Reply
from jaxinfer.server.settings import MAX_SEQUENCES, ServerSettings
from jaxinfer.validation import brief

_EVENT_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Service:
    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        self.llm, self.settings = llm, settings
        self.names = settings.served_model_name or [llm.config.model]
        self.jobs = Jobs(llm, settings.enable_log_requests)
        self.metrics = Metrics(lambda: llm.loop.stats)
        self.is_warm = False
        self._places = (llm.config.max_num_seqs or 0) * llm.config.data_parallel_size
        self._open_samples = 0
        self._grammar_threads = ThreadPoolExecutor(
            2
        )  # so that slow schemas hold up only their like

    def require_engine(self) -> None:
        if problem := self.llm.loop.ended or (not self.is_warm and "the engine is warming up"):
            raise ApiError(503, problem)

    def model_for(self, body: Body) -> str:
        if body.model and body.model not in self.names:
            message = f"model: {brief(body.model)} is not served here, only {', '.join(self.names)}"
            raise ApiError(404, message, "model", "model_not_found")
        return body.model or self.names[0]

    async def answer(
        self, body: Generation, prompts: int, prepare: Callable[[], Job], cleanup: AsyncExitStack
    ) -> Response:
        arrived, model = time.monotonic(), self.model_for(body)
        self.require_engine()
        cleanup.enter_context(self._room_for(prompts, body.samples))
        threads = self._grammar_threads if body.may_need_grammar else None
        job = await asyncio.get_running_loop().run_in_executor(threads, prepare)
        reply = Reply(job, model, self.metrics, arrived)
        cleanup.callback(reply.record_end, prompts)
        if not body.stream:
            return Response(await reply.whole(), media_type="application/json")
        events = await cleanup.enter_async_context(aclosing(reply.events()))
        return StreamingResponse(events, headers=_EVENT_HEADERS, media_type="text/event-stream")

    @contextmanager
    def _room_for(self, prompts: int, samples: int) -> Iterator[None]:
        """Held until the answer has been sent, so that it also bounds what is still unread."""
        count, queue = prompts * samples, self.settings.max_queued_requests
        if count > (most := min(MAX_SEQUENCES, self._places + queue)):
            field = "prompt" if prompts > 1 else "n"
            message = f"{prompts} prompts of {samples} samples each exceed the limit of {most}"
            message += " (max_num_seqs and max_queued_requests)" * (most < MAX_SEQUENCES)
            raise ApiError(400, f"{field}: {message}", field)
        if self._open_samples + count > self._places + queue:
            message = (
                f"the queue is full: {self._open_samples} samples are in progress, and the server "
                f"takes {self._places} running and {queue} waiting"
            )
            raise ApiError(429, message, code="queue_full")
        self._open_samples += count
        try:
            yield
        finally:
            self._open_samples -= count
