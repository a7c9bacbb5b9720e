"""Gives a route its request, without letting a large body hold up the event loop."""

from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated, Any, get_type_hints

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute

from jaxinfer.server.bodies import read_body
from jaxinfer.server.protocol import RequestBody
from jaxinfer.server.service import RequestContext, Service

SMALL_BODY_BYTES = 4 << 10  # It is read on the event loop, which is quicker than a thread.
LARGE_BODY_BYTES = 256 << 10  # A client's larger ones are taken one at a time.


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _context(request: Request) -> RequestContext:
    return request.state.context


ServiceDep = Annotated[Service, Depends(_service)]
ContextDep = Annotated[RequestContext, Depends(_context)]


class _ParsedRequest(Request):
    """A request whose body is already a model, so FastAPI does not parse it on the event loop."""

    model: RequestBody  # It is not in the scope, which an idle connection keeps alive.

    async def json(self) -> RequestBody:
        return self.model


class BodyRoute(APIRoute):
    """Reads the endpoint's `body` argument, if it has one, on a worker of the request's client."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        body_type = get_type_hints(self.endpoint).get("body")
        if body_type is None:
            return handle

        async def read_and_handle(request: Request) -> Response:
            request = _ParsedRequest(request.scope, request.receive)
            service = await _service(request)
            client = service.clients[request.state.key_number]
            data = await request.body()
            read = partial(read_body, body_type, data, service.settings.max_prompt_tokens)
            async with AsyncExitStack() as preparing:
                if len(data) > LARGE_BODY_BYTES:
                    await preparing.enter_async_context(client.large_body_lock)
                is_small = len(data) <= SMALL_BODY_BYTES
                request.model = read() if is_small else await client.workers.run(read)
                request.state.context = RequestContext(client, request.state.cleanup, preparing)
                return await handle(request)

        return read_and_handle
