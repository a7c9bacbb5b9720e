"""Parsing and validating a request's body. One that is too large is refused before it is built."""

import json
from typing import Any, TypeVar

import pydantic_core

from jaxinfer.server.errors import ApiError, field_named_in
from jaxinfer.server.json_size import measure
from jaxinfer.server.protocol import Json, RequestBody
from jaxinfer.server.settings import MAX_DEPTH, MAX_SEQUENCES, MAX_VALUES
from jaxinfer.utils.errors import is_deeper

BodyType = TypeVar("BodyType", bound=RequestBody)

# These may hold millions of token ids. Their own validation refuses anything else in them.
_ID_FIELDS = ("prompt", "tokens")
_TOO_DEEP = f"the body is nested deeper than {MAX_DEPTH} levels"


def read_body(body_type: type[BodyType], data: bytes, max_token_ids: int) -> BodyType:
    try:
        fields = _parse(data, max_token_ids)
    except ValueError as error:
        problem = f"the body is not valid JSON: {error}"
        raise ApiError(400, _TOO_DEEP if "recursion limit" in problem else problem) from None
    try:
        return body_type(**fields)
    except ValueError as error:
        raise ApiError(400, str(error), field_named_in(str(error))) from None


def _parse(data: bytes, max_token_ids: int) -> Json:
    data = data.decode(json.detect_encoding(data)).encode()
    size = measure(data)
    too_many = (
        f"the body has {size.values} JSON values, and the limit is {MAX_VALUES} beside "
        f"{max_token_ids} token ids"
    )
    # An object has two strings for each value. Only numbers can be token ids.
    if max(size.containers, size.strings // 2, size.values - max_token_ids) > MAX_VALUES:
        raise ApiError(400, too_many)
    fields = pydantic_core.from_json(data, allow_inf_nan=False)  # It refuses lone surrogates too.
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    if size.values - sum(_count_ids(fields.get(name)) for name in _ID_FIELDS) > MAX_VALUES:
        raise ApiError(400, too_many)
    if is_deeper([value for name, value in fields.items() if name not in _ID_FIELDS], MAX_DEPTH):
        raise ApiError(400, _TOO_DEEP)
    return fields


def _count_ids(value: Any) -> int:
    if not isinstance(value, list):
        return 0
    return len(value) + sum(len(row) for row in value[:MAX_SEQUENCES] if isinstance(row, list))
