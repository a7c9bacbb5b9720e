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
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        detail = ErrorDetail(
            message=str(self), type=_TYPES.get(self.status, kind), param=self.param, code=self.code
        )
        return ErrorBody(error=detail).model_dump()

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold a refused body, in cycles that only a rare collection would free."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def field_of(message: str) -> str | None:
    return found[0] if (found := _FIELD.match(message)) else None


@contextmanager
def blaming(
    field: str, fields: Container[str] = (), renamed: Mapping[str, str] | None = None
) -> Iterator[None]:
    """A refusal in here is a 400 about `field`, unless it starts with another of `fields`.

    `renamed` has the request's names for the engine's.
    """
    try:
        yield
    except ValueError as error:
        problem = error.problem if isinstance(error, InputError) else str(error)
        named = field_of(problem) or ""
        if (own := (renamed or {}).get(named, named)).partition(".")[0] in fields:
            raise ApiError(400, own + problem.removeprefix(named), own) from None
        code = "context_length_exceeded" if _TOO_LONG.match(problem) else None
        raise ApiError(400, f"{field}: {error}", field, code) from None
