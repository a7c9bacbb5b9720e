"""Putting off Ctrl-C until shared state is whole again."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred_interrupt() -> Iterator[None]:
    """The first Ctrl-C takes effect at the end of the block, and a second one at once."""
    # Only the main thread is ever interrupted, and only through a handler that Python runs.
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    interrupted: list[FrameType | None] = []

    def defer(number: int, frame: FrameType | None) -> None:
        interrupted.append(frame)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if interrupted:
        handler(signal.SIGINT, interrupted[0])
