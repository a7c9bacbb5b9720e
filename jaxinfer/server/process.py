"""The server's life. The engine has the main thread, and HTTP another."""

import gc
import logging
import signal
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn

from jaxinfer.async_llm import AsyncLLM
from jaxinfer.config import EngineConfig
from jaxinfer.server.app import make_app
from jaxinfer.server.connection import Connection
from jaxinfer.server.service import Service
from jaxinfer.server.settings import ServerSettings

logger = logging.getLogger(__name__)

LINGER_SECONDS = 10.0  # for clients and /health to hear why the engine has ended
# Longer than clients keep a connection, so that none is closed just as it is used again.
KEEP_ALIVE_SECONDS = 75


class Http:
    def __init__(self, service: Service, listener: socket.socket) -> None:
        settings = service.settings
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        protocol: Any = partial(Connection, stall_timeout=settings.stall_timeout)
        config = uvicorn.Config(
            make_app(service),
            http=protocol,
            log_config=None,
            access_log=not settings.disable_uvicorn_access_log,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(settings.shutdown_timeout + LINGER_SECONDS),
        )
        self._server = uvicorn.Server(config)
        self._deadline = threading.Timer(settings.shutdown_timeout, service.llm.loop.stop)
        self._deadline.daemon = True

        def run() -> None:
            try:
                self._server.run([listener])
            finally:
                service.llm.loop.stop()

        listener.listen()
        self.thread = threading.Thread(target=run, name="http", daemon=True)
        self.thread.start()

    def drain(self) -> None:
        """Takes no new requests, and stops the engine once the others are answered, or in time."""
        if not self._server.should_exit:
            self._server.should_exit = True
            self._deadline.start()


def serve(engine: EngineConfig, settings: ServerSettings) -> None:
    # A taken port is found before the model loads. In a cluster, only host 0 needs one.
    listener = None if engine.distributed else bind(settings)
    _log_with_times()
    logger.info("loading %s", engine.model)
    llm = AsyncLLM(engine)
    if llm.is_follower:
        llm.warm_up()
        _on_first_signal(lambda: logger.info("this host ends when host 0 has drained"))
        llm.run()
        return

    service = Service(llm, settings)
    http = Http(service, listener or bind(settings))
    logger.info("listening on %s; warming up, which compiles every step", http.url)
    llm.warm_up()
    # A large body sets off full collections, which would stop every thread to walk all of JAX.
    gc.collect()
    gc.freeze()

    def drain() -> None:
        logger.info("draining for up to %g s; a second signal ends it", settings.shutdown_timeout)
        http.drain()

    _on_first_signal(drain)
    service.is_warm = True
    logger.info("ready: %s/v1 serves %s", http.url, ", ".join(service.names))
    try:
        llm.run()
    except Exception as error:
        logger.exception("the engine has died")
        http.thread.join(LINGER_SECONDS)
        http.drain()
        http.thread.join(LINGER_SECONDS)
        raise ValueError(llm.loop.ended) from error
    http.thread.join()


def bind(settings: ServerSettings) -> socket.socket:
    """It does not listen yet, so that clients are refused, and not kept waiting, during a load."""
    host, port = settings.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


def _on_first_signal(action: Callable[[], None]) -> None:
    signals = (signal.SIGTERM, signal.SIGINT)

    def handle(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        action()

    for number in signals:
        signal.signal(number, handle)


def _log_with_times() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for name, level in (("jaxinfer", "INFO"), ("uvicorn.access", "INFO"), ("uvicorn", "WARNING")):
        own = logging.getLogger(name)
        own.handlers, own.propagate = [handler], False
        own.setLevel(level)
