"""Errors in OpenAI's shape."""

import re
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import BaseModel

from jaxinfer.utils.errors import InputError

# A message from validation starts with the path to its field.
_FIELD = re.compile(r"\w+(\.\w+)*")
_TOO_LONG = re.compile(r"the prompt has \d+ ")
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


class ApiError(Exception):
    """An error that becomes an HTTP response with this status, in OpenAI's format."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        detail = ErrorDetail(
            message=str(self), type=_TYPES.get(self.status, kind), param=self.param, code=self.code
        )
        return ErrorBody(error=detail).model_dump()

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def drop_tracebacks(error: BaseException | None) -> None:
    """Free a refused body now: traceback frames hold it in cycles until a full collection."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def field_named_in(message: str) -> str | None:
    """Return the dotted field name that a validation message starts with."""
    match = _FIELD.match(message)
    return match[0] if match else None


@contextmanager
def as_bad_request(
    field: str, fields: Container[str] = (), renamed: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Turn a ValueError in this block into a 400 about `field`.

    If the message starts with one of `fields`, the error is about that field instead. `renamed`
    maps the engine's names for fields to the request's.
    """
    try:
        yield
    except ValueError as error:
        problem = error.problem if isinstance(error, InputError) else str(error)
        engine_field = field_named_in(problem) or ""
        request_field = (renamed or {}).get(engine_field, engine_field)
        if request_field.partition(".")[0] in fields:
            message = request_field + problem.removeprefix(engine_field)
            raise ApiError(400, message, request_field) from None
        code = "context_length_exceeded" if _TOO_LONG.match(problem) else None
        raise ApiError(400, f"{field}: {error}", field, code) from None
