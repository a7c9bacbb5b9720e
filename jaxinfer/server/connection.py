"""Drops a connection whose client stalls, for which uvicorn has no setting."""

import asyncio
import socket
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from jaxinfer.server.errors import ApiError
from jaxinfer.server.settings import MAX_HEADER_BYTES, MAX_PIPELINED, MIN_UPLOAD_RATE


class Connection(HttpToolsProtocol):
    """An HTTP connection whose client has a budget of `stall_timeout` seconds to send a request.

    Each `MIN_UPLOAD_RATE` bytes win one second back, so a slow trickle times out as silence does.
    """

    def __init__(self, *args: Any, stall_timeout: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stall_timeout = stall_timeout
        self._timer: asyncio.TimerHandle | None = None
        self._expires_at = 0.0
        self._unanswered = 0  # It is -1 if a request was refused before all of it had come.
        self._is_receiving = False
        self._header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timer(self._stall_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self._drop(ApiError(431, f"the headers exceed the limit of {MAX_HEADER_BYTES} bytes"))
        elif self._unanswered > MAX_PIPELINED:
            self.transport.close()
        elif self._is_receiving:
            seconds_left = self._expires_at - self.loop.time()
            self._restart_timer(
                min(self._stall_timeout, seconds_left + len(data) / MIN_UPLOAD_RATE)
            )

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving = True
        self._set_reader_timeout(self._stall_timeout)
        self._expires_at = self.loop.time() + self._stall_timeout

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._header_bytes = 0

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0  # Trailers may follow, and they count as headers.

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_receiving = False
        self._unanswered += 1

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unanswered -= 1
        self._restart_timer(self._stall_timeout if self._is_receiving else self.timeout_keep_alive)
        # Once the kernel has buffered the whole answer it costs the server nothing more, so the
        # client may read as slowly as it likes.
        if not (self._unanswered or self._is_receiving or self.transport.get_write_buffer_size()):
            self._set_reader_timeout(0)

    def _set_reader_timeout(self, seconds: float) -> None:
        """Have the kernel drop a client that stops reading. Zero means no timeout.

        Only the kernel sees a reader stall, since its buffers can take megabytes of an answer. A
        connection that times out looks like any other disconnect.
        """
        sock = self.transport.get_extra_info("socket")
        if sock and hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux has it.
            with suppress(OSError):  # The socket may have been closed.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * seconds))

    def _restart_timer(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._expires_at = self.loop.time() + seconds
        self._timer = self.loop.call_later(seconds, self._expire)

    def _expire(self) -> None:
        if self._unanswered > 0:
            return  # It is the server's turn, and the end of its answer sets the timer again.
        self._drop(ApiError(408, "the request stalled, or came too slowly"))

    def _drop(self, error: ApiError) -> None:
        """Close the connection. The error is sent only if no other answer is outstanding."""
        if self._is_receiving and not self._unanswered and not self.transport.is_closing():
            body = error.response().body
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
                "connection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
