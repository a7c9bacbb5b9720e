"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib import metadata
from typing import Any

import prometheus_client
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from jaxinfer.async_llm import EngineEnded
from jaxinfer.server.errors import ApiError, ErrorBody, drop_tracebacks
from jaxinfer.server.guard import METRICS_PATH, OPEN_PATH, Guard, has_key
from jaxinfer.server.protocol import (
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Json,
    TokenizeRequest,
)
from jaxinfer.server.routing import BodyRoute, InContext, Served
from jaxinfer.server.service import Service
from jaxinfer.utils.errors import brief, first_line

_STARTED = int(time.time())
_STREAMS: Any = {200: {"content": {"text/event-stream": {}}}}
routes = APIRouter(
    route_class=BodyRoute, responses={"default": {"model": ErrorBody, "description": "An error"}}
)


@routes.post("/v1/chat/completions", responses=_STREAMS)
async def chat(body: ChatRequest, service: Served, context: InContext) -> Response:
    """Answers a conversation."""
    return await service.answer(body, 1, partial(service.jobs.chat, body), context)


@routes.post("/v1/completions", responses=_STREAMS)
async def complete(body: CompletionRequest, service: Served, context: InContext) -> Response:
    """Continues one prompt or several."""
    prepare = partial(service.jobs.completion, body)
    return await service.answer(body, len(body.prompt), prepare, context)


@routes.get("/v1/models")
async def list_models(service: Served) -> Json:
    return {"object": "list", "data": [await get_model(name, service) for name in service.names]}


@routes.get("/v1/models/{name:path}")
async def get_model(name: str, service: Served) -> Json:
    return {
        "id": service.model_for(Body(model=name)),
        "object": "model",
        "created": _STARTED,
        "owned_by": "jaxinfer",
        "max_model_len": service.llm.config.max_model_len,
    }


@routes.post("/tokenize")
async def tokenize(body: TokenizeRequest, service: Served, context: InContext) -> Response:
    """The text and the ids that a prompt or a conversation would run as."""
    service.model_for(body)
    return await context.client.workers.run(
        lambda: JSONResponse(service.jobs.prompts.tokenize(body))
    )


@routes.post("/detokenize")
async def detokenize(body: DetokenizeRequest, service: Served, context: InContext) -> Response:
    service.model_for(body)
    return await context.client.workers.run(
        lambda: JSONResponse(service.jobs.prompts.detokenize(body))
    )


@routes.head(OPEN_PATH, include_in_schema=False)
@routes.get(OPEN_PATH)
async def health(service: Served) -> Json:
    """503 until warm-up has ended, and if the engine has died."""
    service.require_engine()
    return {"status": "ok"}


@routes.get(METRICS_PATH, response_class=Response)
async def metrics(request: Request, service: Served) -> Response:
    """With several API keys or a metrics key, all but the metrics key see only the load."""
    settings = service.settings
    is_restricted = settings.has_several_clients or settings.metrics_key is not None
    text = service.metrics.render(is_restricted and not has_key(request, settings.metrics_key))
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


def make_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="jaxinfer", version=metadata.version("jaxinfer"), lifespan=_logging, redoc_url=None
    )
    app.state.service = service
    app.include_router(routes)
    app.add_middleware(Guard, service.settings)
    for kind in (ApiError, HTTPException, EngineEnded, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


@asynccontextmanager
async def _logging(app: FastAPI) -> AsyncIterator[None]:
    service: Service = app.state.service
    if service.settings.disable_log_stats:
        yield
        return
    task = asyncio.create_task(service.metrics.log_for_ever())
    yield
    task.cancel()


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        drop_tracebacks(error)
        return error.response()
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {brief(request.scope['path'])}"
        response = ApiError(error.status_code, message).response()
        response.headers.update(error.headers or {})
        return response
    return ApiError(503 if isinstance(error, EngineEnded) else 500, first_line(error)).response()
