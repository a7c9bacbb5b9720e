"""Starting and stopping the server. The engine runs on the main thread, and HTTP on another."""

import gc
import logging
import signal
import socket
import ssl
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn

from jaxinfer.config import EngineConfig
from jaxinfer.engine.background_engine import BackgroundEngine
from jaxinfer.server.app import make_app
from jaxinfer.server.connection import Connection
from jaxinfer.server.models import ServedModels, with_room_for
from jaxinfer.server.service import Service
from jaxinfer.server.settings import ServerSettings
from jaxinfer.server.tls import tls_context

logger = logging.getLogger(__name__)

LINGER_SECONDS = 10.0  # how long clients and /health can still learn why the engine ended
# This is longer than clients keep a connection, so that none is closed just as it is reused.
KEEP_ALIVE_SECONDS = 75


class HttpServer:
    """Runs uvicorn on its own thread."""

    def __init__(
        self, service: Service, listener: socket.socket, tls: ssl.SSLContext | None = None
    ) -> None:
        settings = service.settings
        host, port = listener.getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.url = f"{'https' if tls else 'http'}://{address}"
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
        config.load()
        config.ssl = tls  # Given the files, uvicorn would read them only after the model.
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
        """Stop taking requests, and stop the engine once the rest finish or time runs out."""
        if not self._server.should_exit:
            self._server.should_exit = True
            self._deadline.start()


def serve(engine: EngineConfig, settings: ServerSettings) -> None:
    """Load the model and serve it, until a signal or the engine's failure."""
    tls = tls_context(settings)
    # A taken port is found before the model loads. In a cluster, only host 0 needs one.
    listener = None if engine.distributed else bind(settings)
    _log_with_times()
    engine = with_room_for(settings.lora_modules, engine)
    logger.info("loading %s", engine.model)
    llm = BackgroundEngine(engine)
    if llm.is_follower:
        _held = ServedModels(llm, settings)  # Host 0's steps can use only adapters that are held.
        llm.warm_up()
        _on_first_signal(lambda: logger.info("this host ends when host 0 has drained"))
        llm.run()
        return

    service = Service(llm, settings)
    http = HttpServer(service, listener or bind(settings), tls)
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
    logger.info("ready: %s/v1 serves %s", http.url, ", ".join(service.models.names))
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
    """Bind the port without listening, so that clients are refused while the model loads."""
    host = settings.host
    port = settings.port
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
        for signal_number in signals:
            signal.signal(signal_number, signal.SIG_DFL)
        action()

    for signal_number in signals:
        signal.signal(signal_number, handle)


def _log_with_times() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for name, level in (("jaxinfer", "INFO"), ("uvicorn.access", "INFO"), ("uvicorn", "WARNING")):
        named_logger = logging.getLogger(name)
        named_logger.handlers = [handler]
        named_logger.propagate = False
        named_logger.setLevel(level)
