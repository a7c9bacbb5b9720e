"""Middleware that checks the API key and the body's size, and cancels on a disconnect."""

import asyncio
import hmac
from contextlib import AsyncExitStack

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxinfer.server.errors import ApiError
from jaxinfer.server.settings import ServerSettings

OPEN_PATH = "/health"
METRICS_PATH = "/metrics"


class GuardMiddleware:
    """Guards every request. It is plain ASGI, since `BaseHTTPMiddleware` hides disconnects.

    `request.state.key_number` says which API key a request has. What a route puts on
    `request.state.cleanup` is closed however the request ends.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            request.state.key_number = self._identify(request)
            body = await self._read(request)
        except ApiError as error:
            return await error.response()(scope, receive, send)
        except ClientDisconnect:
            return None

        replayed: asyncio.Queue[Message] = asyncio.Queue()
        replayed.put_nowait({"type": "http.request", "body": body})
        async with AsyncExitStack() as request.state.cleanup:
            handler = asyncio.ensure_future(self._app(scope, replayed.get, send))
            # After the body, the only message is a disconnect.
            disconnect = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([handler, disconnect], return_when=asyncio.FIRST_COMPLETED)
            finally:
                disconnect.cancel()
                handler.cancel()
                await asyncio.wait([handler])
            return None if handler.cancelled() else handler.result()

    def _identify(self, request: Request) -> int:
        """Return the key's position in the settings, or 0 where a request needs no API key."""
        settings = self._settings
        path = request.scope["path"]
        if not settings.api_key or path == OPEN_PATH:
            return 0
        if path == METRICS_PATH and has_key(request, settings.metrics_key):
            return 0
        matches = [has_key(request, key) for key in settings.api_key]
        if not any(matches):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key")
        return matches.index(True)

    async def _read(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for piece in request.stream():
            body += piece
            self._check_size(len(body))
        # Any web page could make a browser post the other types here.
        content_type = request.headers.get("content-type", "").split(";")[0].strip().lower()
        if body and content_type != "application/json":
            raise ApiError(415, "send the header 'Content-Type: application/json'")
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            message = f"the body has {size} bytes or more, and the limit is {limit}"
            raise ApiError(413, message, code="request_too_large")


def has_key(request: Request, key: str | None) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if key is None or scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
