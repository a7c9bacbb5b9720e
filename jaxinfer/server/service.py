"""Admitting a request, if there is room, and running it to its response."""

import time
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from functools import partial

from fastapi.responses import Response, StreamingResponse

from jaxinfer.engine.background_engine import BackgroundEngine, Caller
from jaxinfer.server.clients import AdmissionQueue, Client
from jaxinfer.server.errors import ApiError
from jaxinfer.server.metrics import Metrics
from jaxinfer.server.models import ServedModels
from jaxinfer.server.prepare import PreparedRequest, RequestOrigin, RequestPreparer
from jaxinfer.server.protocol import GenerationRequest
from jaxinfer.server.reply import Reply
from jaxinfer.server.settings import ServerSettings

_EVENT_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclass(frozen=True)
class RequestContext:
    """What a route knows about a request beside its body."""

    client: Client
    cleanup: AsyncExitStack  # It is closed when the request ends.
    preparing: AsyncExitStack  # It is closed as soon as the prompts are ready.


class Service:
    """The state that all routes share: the engine, the settings, the clients and the metrics."""

    def __init__(self, llm: BackgroundEngine, settings: ServerSettings) -> None:
        self.llm = llm
        self.settings = settings
        self.models = ServedModels(llm, settings)
        self.preparer = RequestPreparer(llm, settings)
        self.metrics = Metrics(lambda: llm.loop.stats)
        self.is_warm = False
        max_running = (llm.config.max_num_seqs or 0) * llm.config.data_parallel_size
        # A client is named by its key's position, so that no key reaches the engine or a log.
        self.clients = [
            Client(f"key {key_number}", AdmissionQueue(max_running, settings.max_queued_requests))
            for key_number in range(len(settings.api_key) or 1)
        ]

    def require_engine(self) -> None:
        """Raise a 503 unless the engine is ready for requests."""
        if reason := self.llm.loop.ended:
            raise ApiError(503, reason)
        if not self.is_warm:
            raise ApiError(503, "the engine is warming up")

    async def answer(
        self,
        body: GenerationRequest,
        num_prompts: int,
        prepare: Callable[[RequestOrigin], PreparedRequest],
        context: RequestContext,
    ) -> Response:
        """Admit a request, call `prepare` on a worker thread, and return or stream the output."""
        arrival_time = time.monotonic()
        model = self.models.find(body.model)
        self.require_engine()
        client = context.client
        ticket = context.cleanup.enter_context(client.queue.admit(num_prompts, body.samples))
        origin = RequestOrigin(
            Caller(client.name, body.priority), ticket.finish_prompts, model.adapter
        )
        workers = client.schema_workers if body.may_compile_schema else client.workers
        prepared = await workers.run(partial(prepare, origin))
        await context.preparing.aclose()
        reply = Reply(
            prepared, model.name, self.metrics, arrival_time, self.settings.has_several_clients
        )
        context.cleanup.callback(reply.record_end, num_prompts)
        if not body.stream:
            return Response(await reply.as_json(), media_type="application/json")
        events = await context.cleanup.enter_async_context(aclosing(reply.events()))
        return StreamingResponse(events, headers=_EVENT_HEADERS, media_type="text/event-stream")
