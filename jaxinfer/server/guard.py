"""What every request passes: the key, the limits on its body, and a watch for a disconnect."""

import asyncio
import hmac
import json
from contextlib import AsyncExitStack

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxinfer.server.errors import ApiError
from jaxinfer.server.settings import MAX_DEPTH, ServerSettings
from jaxinfer.validation import is_deeper

OPEN_PATH = "/health"


class Guard:
    """Plain ASGI, because Starlette's `BaseHTTPMiddleware` hides disconnects.

    What a route puts on `request.state.cleanup` is closed however the request ends.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._most_bytes = app, settings.max_body_bytes
        self._keys = [key.encode() for key in settings.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self._check_key(request)
            body = await self._read(request)
            body = body and _checked_json(request, body)
        except ApiError as error:
            return await error.response()(scope, receive, send)
        except ClientDisconnect:
            return None

        replayed: asyncio.Queue[Message] = asyncio.Queue()
        replayed.put_nowait({"type": "http.request", "body": body})
        async with AsyncExitStack() as request.state.cleanup:
            work = asyncio.ensure_future(self._app(scope, replayed.get, send))
            # After the body, the only message is a disconnect.
            watch = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            finally:
                watch.cancel()
                work.cancel()
                await asyncio.wait([work])
            return None if work.cancelled() else work.result()

    def _check_key(self, request: Request) -> None:
        if not self._keys or request.scope["path"] == OPEN_PATH:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.strip().encode("latin-1"), key) for key in self._keys]
        if scheme.lower() != "bearer" or not any(matches):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key")

    async def _read(self, request: Request) -> bytes:
        declared, body = int(request.headers.get("content-length", 0)), bytearray()
        self._check_size(declared)
        async for piece in request.stream():
            body += piece
            self._check_size(len(body))
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            message = f"the body has {size} bytes or more, and the limit is {self._most_bytes}"
            raise ApiError(413, message, code="request_too_large")


def _checked_json(request: Request, body: bytes) -> bytes:
    # Any web page could make a browser post the other types here.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "send the header 'Content-Type: application/json'")
    too_deep = ApiError(400, f"the body is nested deeper than {MAX_DEPTH} levels")
    try:
        body = body.decode(json.detect_encoding(body)).encode()
        value = pydantic_core.from_json(body, allow_inf_nan=False)  # refuses lone surrogates too
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    if is_deeper(value, MAX_DEPTH):
        raise too_deep
    return body
