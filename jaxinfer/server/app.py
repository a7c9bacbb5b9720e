"""The HTTP routes, and the FastAPI app that serves them."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib import metadata
from typing import Any

import prometheus_client
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from jaxinfer.engine.background_engine import EngineEnded
from jaxinfer.server.errors import ApiError, ErrorBody, drop_tracebacks
from jaxinfer.server.guard import METRICS_PATH, OPEN_PATH, GuardMiddleware, has_key
from jaxinfer.server.protocol import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Json,
    TokenizeRequest,
)
from jaxinfer.server.routing import BodyRoute, ContextDep, ServiceDep
from jaxinfer.server.service import Service
from jaxinfer.utils.errors import brief, first_line

_STARTED = int(time.time())
_STREAMS: Any = {200: {"content": {"text/event-stream": {}}}}
routes = APIRouter(
    route_class=BodyRoute, responses={"default": {"model": ErrorBody, "description": "An error"}}
)


@routes.post("/v1/chat/completions", responses=_STREAMS)
async def chat(body: ChatRequest, service: ServiceDep, context: ContextDep) -> Response:
    """Answers a conversation."""
    return await service.answer(body, 1, partial(service.preparer.chat, body), context)


@routes.post("/v1/completions", responses=_STREAMS)
async def complete(body: CompletionRequest, service: ServiceDep, context: ContextDep) -> Response:
    """Continues one prompt or several."""
    prepare = partial(service.preparer.completion, body)
    return await service.answer(body, len(body.prompt), prepare, context)


@routes.get("/v1/models")
async def list_models(service: ServiceDep) -> Json:
    cards = [await get_model(name, service) for name in service.models.names]
    return {"object": "list", "data": cards}


@routes.get("/v1/models/{name:path}")
async def get_model(name: str, service: ServiceDep) -> Json:
    model = service.models.find(name)
    return {
        "id": model.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "jaxinfer",
        "root": model.root,
        "parent": model.parent,
        "max_model_len": service.llm.max_length,
    }


@routes.post("/tokenize")
async def tokenize(body: TokenizeRequest, service: ServiceDep, context: ContextDep) -> Response:
    """The text and the ids that a prompt or a conversation would run as."""
    service.models.find(body.model)
    return await context.client.workers.run(
        lambda: JSONResponse(service.preparer.prompts.tokenize(body))
    )


@routes.post("/detokenize")
async def detokenize(body: DetokenizeRequest, service: ServiceDep, context: ContextDep) -> Response:
    service.models.find(body.model)
    return await context.client.workers.run(
        lambda: JSONResponse(service.preparer.prompts.detokenize(body))
    )


@routes.head(OPEN_PATH, include_in_schema=False)
@routes.get(OPEN_PATH)
async def health(service: ServiceDep) -> Json:
    """503 until warm-up has ended, and if the engine has died."""
    service.require_engine()
    return {"status": "ok"}


@routes.get(METRICS_PATH, response_class=Response)
async def metrics(request: Request, service: ServiceDep) -> Response:
    """With several API keys or a metrics key, all but the metrics key see only the load."""
    settings = service.settings
    is_restricted = settings.has_several_clients or settings.metrics_key is not None
    text = service.metrics.render(is_restricted and not has_key(request, settings.metrics_key))
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


def make_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="jaxinfer",
        version=metadata.version("jaxinfer"),
        lifespan=_log_stats_while_serving,
        redoc_url=None,
    )
    app.state.service = service
    app.include_router(routes)
    settings = service.settings
    app.add_middleware(GuardMiddleware, settings)
    if settings.allowed_origins:
        # It is the outermost, since a browser's preflight request has no API key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in settings.allowed_origins],
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
        )
    for error_type in (ApiError, HTTPException, EngineEnded, Exception):
        app.add_exception_handler(error_type, _error_response)
    return app


@asynccontextmanager
async def _log_stats_while_serving(app: FastAPI) -> AsyncIterator[None]:
    service: Service = app.state.service
    if service.settings.disable_log_stats:
        yield
        return
    task = asyncio.create_task(service.metrics.log_forever())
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
