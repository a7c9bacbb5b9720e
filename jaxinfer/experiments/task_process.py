"""Calls a task's methods in another process, so that a scorer that hangs or crashes harms no run.

One process serves every call. It is replaced only after a call that hung or killed it.
"""

import importlib
import inspect
import logging
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from jaxinfer.experiments.tasks import make_task
from jaxinfer.scoring.user_code import import_code, source_hashes
from jaxinfer.tasks import Task
from jaxinfer.utils.errors import first_line

MAX_MESSAGE_CHARACTERS = 500
EXIT_SECONDS = 2
_SAFE_PATH = "PYTHONSAFEPATH"
_SET_HERE = "jaxinfer"


class CallFailed(ValueError):
    """The method raised, hung or ended its process."""


class TaskProcess:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._running: tuple[BaseProcess, Connection] | None = None
        self._code: dict[str, str] | None = None

    @property
    def code(self) -> dict[str, str]:
        """Returns the hash of each of the user's modules, as the process imported them."""
        if self._code is None:
            self._start()
        return self._code or {}

    def call(self, method: str, *arguments: Any) -> Any:
        process, connection = self._running or self._start()
        seconds = self._task.scorer_timeout
        try:
            connection.send((method, arguments))
            if not connection.poll(seconds):
                self._kill()
                raise CallFailed(f"timed out after {seconds:g} s, which is task.scorer_timeout")
            result = connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise CallFailed(f"its process ended with status {process.exitcode}") from None
        if isinstance(result, CallFailed):
            raise result
        return result

    def close(self) -> None:
        """Ends the process, which first gets a moment to flush what the user's code wrote."""
        if self._running:
            process, connection = self._running
            connection.close()
            process.join(EXIT_SECONDS)
            self._kill()

    def _kill(self) -> None:
        assert self._running
        process, connection = self._running
        self._running = None
        connection.close()
        with suppress(ProcessLookupError, PermissionError):
            # The process leads a group, which holds any programs that the scorer started.
            os.killpg(process.pid or 0, signal.SIGKILL)
        process.kill()
        process.join()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # A fork of JAX's threads can deadlock.
        connection, other_end = context.Pipe()
        process = context.Process(target=_serve, args=(self._task.model_dump(), other_end))
        with _without_the_working_directory():
            process.start()
        other_end.close()
        self._running = process, connection
        try:
            code = connection.recv()
        except EOFError:
            code = ValueError("the process that scores ended while it imported the task's code")
        if isinstance(code, dict) and self._code not in (None, code):
            code = ValueError(
                "the task's code changed during the run; finished rows are kept, and the same "
                "command resumes and scores them all with the new code"
            )
        if isinstance(code, ValueError):
            self.close()
            raise code
        self._code = code
        return self._running


@contextmanager
def _without_the_working_directory() -> Iterator[None]:
    """A new process would import from there first, and it may be someone else's run folder."""
    is_set = _SAFE_PATH in os.environ
    os.environ.setdefault(_SAFE_PATH, _SET_HERE)
    try:
        yield
    finally:
        if not is_set:
            del os.environ[_SAFE_PATH]


def _serve(values: dict[str, Any], connection: Connection) -> None:
    if os.environ.get(_SAFE_PATH) == _SET_HERE:  # The programs that a scorer starts run as usual.
        del os.environ[_SAFE_PATH]
    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # It would print outputs raw.
    os.setsid()
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    try:
        task = make_task(values, trust_code=True)
        if task.metric == "math":
            importlib.import_module("math_verify")  # The first sample has no time for this.
        if "metric" in task.imports:
            _check_signature(task.imports["metric"])
        connection.send(source_hashes(task.imports.values()))
    except ValueError as error:
        connection.send(ValueError(str(error)))
        return
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                result = getattr(task, method)(*arguments)
            except BaseException as error:  # A scorer may even call `sys.exit`.
                result = CallFailed(_explained(error))
            connection.send(result)


def _check_signature(name: str) -> None:
    """A wrong one would otherwise show only after the model has loaded."""
    try:
        with suppress(ValueError):  # Some compiled functions do not tell theirs.
            inspect.signature(import_code(name)).bind("", [], {})
    except TypeError as error:
        raise ValueError(f"a scorer takes (prediction, references, row): {error}") from None


def _end_with_the_parent() -> None:
    """A scorer that hangs would otherwise outlive a run that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(os.getpid(), signal.SIGKILL)


def _explained(error: BaseException) -> str:
    """Names the line of the user's code that failed. jaxinfer's own refusals need none."""
    message = first_line(error)[:MAX_MESSAGE_CHARACTERS]
    package = Path(__file__).parents[1]
    for frame in traceback.extract_tb(error.__traceback__):
        if not (path := Path(frame.filename)).is_relative_to(package):
            return f"{type(error).__name__}: {message} ({path.name}, line {frame.lineno})"
    return message
