"""Field names, types and limits that the readers of all formats share."""

import re
from collections.abc import Iterator
from typing import Any

from jaxinfer.utils.errors import brief

MAX_RECORD_CHARACTERS = 64 << 20

Records = Iterator[tuple[str, Any]]  # each with its file and line


def field_name(key: object) -> str:
    """Normalizes a key or a heading, so that "Ground Truth" is ground_truth."""
    return re.sub(r"[\s_-]+", "_", str(key).strip().lower())


def fields_of(where: str, record: dict[Any, Any]) -> dict[str, Any]:
    fields = {field_name(key): value for key, value in record.items()}
    if len(fields) < len(record):
        raise ValueError(f"{where}: two of the keys {brief(list(record))} are the same name")
    return fields


def is_conversation(value: Any) -> bool:
    def is_message(item: Any) -> bool:
        return isinstance(item, dict) and "role" in map(field_name, item)

    return isinstance(value, list) and bool(value) and all(map(is_message, value))
