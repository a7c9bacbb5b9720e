"""Takes a request in, if there is room, and sees it through."""

import time
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from functools import partial

from fastapi.responses import Response, StreamingResponse

from jaxinfer.async_llm import AsyncLLM, Caller
from jaxinfer.server.clients import Client, Queue
from jaxinfer.server.errors import ApiError
from jaxinfer.server.jobs import Job, Jobs, Origin
from jaxinfer.server.metrics import Metrics
from jaxinfer.server.protocol import Body, Generation
from jaxinfer.server.reply import Reply
from jaxinfer.server.settings import ServerSettings
from jaxinfer.utils.errors import brief

_EVENT_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclass(frozen=True)
class Context:
    """What a route knows about a request beside its body."""

    client: Client
    cleanup: AsyncExitStack  # It is closed when the request ends.
    preparing: AsyncExitStack  # It is closed as soon as the prompts are ready.


class Service:
    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.settings = settings
        self.names = settings.served_model_name or [llm.config.model]
        self.jobs = Jobs(llm, settings)
        self.metrics = Metrics(lambda: llm.loop.stats)
        self.is_warm = False
        running = (llm.config.max_num_seqs or 0) * llm.config.data_parallel_size
        # A client is named by its key's position, so that no key reaches the engine or a log.
        self.clients = [
            Client(f"key {number}", Queue(running, settings.max_queued_requests))
            for number in range(len(settings.api_key) or 1)
        ]

    def require_engine(self) -> None:
        if problem := self.llm.loop.ended or (not self.is_warm and "the engine is warming up"):
            raise ApiError(503, problem)

    def model_for(self, body: Body) -> str:
        if body.model and body.model not in self.names:
            message = f"model: {brief(body.model)} is not served here, only {', '.join(self.names)}"
            raise ApiError(404, message, "model", "model_not_found")
        return body.model or self.names[0]

    async def answer(
        self, body: Generation, prompts: int, prepare: Callable[[Origin], Job], context: Context
    ) -> Response:
        arrived = time.monotonic()
        model = self.model_for(body)
        self.require_engine()
        client = context.client
        ticket = context.cleanup.enter_context(client.queue.admit(prompts, body.samples))
        origin = Origin(Caller(client.name, body.priority), ticket.finish_prompts)
        workers = client.schema_workers if body.may_compile_schema else client.workers
        job = await workers.run(partial(prepare, origin))
        await context.preparing.aclose()
        reply = Reply(job, model, self.metrics, arrived, self.settings.has_several_clients)
        context.cleanup.callback(reply.record_end, prompts)
        if not body.stream:
            return Response(await reply.whole(), media_type="application/json")
        events = await context.cleanup.enter_async_context(aclosing(reply.events()))
        return StreamingResponse(events, headers=_EVENT_HEADERS, media_type="text/event-stream")
