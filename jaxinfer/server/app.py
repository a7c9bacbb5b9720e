"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib import metadata
from typing import Annotated, Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from jaxinfer.async_llm import EngineEnded
from jaxinfer.server.errors import ApiError, ErrorBody, field_of
from jaxinfer.server.guard import OPEN_PATH, Guard
from jaxinfer.server.protocol import (
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Json,
    TokenizeRequest,
)
from jaxinfer.server.service import Service
from jaxinfer.validation import brief, first_line

_STARTED = int(time.time())
_STREAMS: Any = {200: {"content": {"text/event-stream": {}}}}
routes = APIRouter(responses={"default": {"model": ErrorBody, "description": "An error"}})


async def _service(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]


@routes.post("/v1/chat/completions", responses=_STREAMS)
async def chat(body: ChatRequest, request: Request, service: Served) -> Response:
    """Answers a conversation."""
    return await service.answer(body, 1, partial(service.jobs.chat, body), request.state.cleanup)


@routes.post("/v1/completions", responses=_STREAMS)
async def complete(body: CompletionRequest, request: Request, service: Served) -> Response:
    """Continues one prompt or several."""
    prepare = partial(service.jobs.completion, body)
    return await service.answer(body, len(body.prompt), prepare, request.state.cleanup)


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
def tokenize(body: TokenizeRequest, service: Served) -> Json:
    """The text and the ids that a prompt or a conversation would run as."""
    service.model_for(body)
    return service.jobs.prompts.tokenize(body)


@routes.post("/detokenize")
def detokenize(body: DetokenizeRequest, service: Served) -> Json:
    service.model_for(body)
    return service.jobs.prompts.detokenize(body)


@routes.head(OPEN_PATH, include_in_schema=False)
@routes.get(OPEN_PATH)
async def health(service: Served) -> Json:
    """503 until warm-up has ended, and if the engine has died."""
    service.require_engine()
    return {"status": "ok"}


@routes.get("/metrics", response_class=Response)
async def metrics(service: Served) -> Response:
    text = prometheus_client.generate_latest(service.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


def make_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="jaxinfer", version=metadata.version("jaxinfer"), lifespan=_logging, redoc_url=None
    )
    app.state.service = service
    app.include_router(routes)
    app.add_middleware(Guard, service.settings)
    for kind in (ApiError, RequestValidationError, HTTPException, EngineEnded, Exception):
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
        return error.response()
    if isinstance(error, RequestValidationError):
        if problem := error.errors()[0].get("ctx", {}).get("error"):  # a Body's own, in one line
            return ApiError(400, str(problem), field_of(str(problem))).response()
        return ApiError(400, "the body must be a JSON object").response()
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {brief(request.scope['path'])}"
        response = ApiError(error.status_code, message).response()
        response.headers.update(error.headers or {})
        return response
    return ApiError(503 if isinstance(error, EngineEnded) else 500, first_line(error)).response()
