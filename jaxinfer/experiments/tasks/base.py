"""What the built-in tasks share, beyond the public interface in `jaxinfer.tasks`."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, Field

from jaxinfer.config.base import ONE_OR_MANY, Name
from jaxinfer.outputs import Prompt
from jaxinfer.tasks import Row, Task
from jaxinfer.utils.errors import brief

T = TypeVar("T")


def _distinct(values: list[T]) -> list[T]:
    if len(set(values)) < len(values):
        raise ValueError(f"{brief(values)} lists a value twice")
    return values


OneOrMore = Annotated[
    list[T],
    ONE_OR_MANY,
    Field(min_length=1),
    AfterValidator(_distinct),
]


class WordedTask(Task):
    """A task whose prompts the user can word."""

    chat: bool = True
    prompt_template: Name | None = None

    @property
    def uses_chat(self) -> bool:
        return self.chat


def truncate_middle(row: Row, prompt: Prompt, limit: int | None) -> tuple[Row, Prompt]:
    """Keeps both ends, where the instruction and the question are."""
    tokens = prompt.token_ids
    if limit is None or len(tokens) <= limit:
        return row, prompt
    labels = row.labels | {"truncated_tokens": len(tokens) - limit}
    kept = tokens[: limit // 2] + tokens[len(tokens) - (limit - limit // 2) :]
    return dataclasses.replace(row, labels=labels), dataclasses.replace(prompt, token_ids=kept)


def row_id(where: str, given: Any, default: int) -> int | str:
    if given is None or given == "":
        return default
    if isinstance(given, float) and given.is_integer():  # pandas writes 1.0 in a column with gaps.
        return int(given)
    if not isinstance(given, int | str) or isinstance(given, bool):
        raise ValueError(f"{where}: an id is text or a whole number, not {brief(given)}")
    return given


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the common prefix."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
