"""Hashes a task's rows while they are read, so that the hash covers the rows that were used."""

import hashlib
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress

from jaxinfer.experiments.hashes import hash_of
from jaxinfer.tasks import Row, Task
from jaxinfer.utils.errors import brief

INPUT = "the input"  # a key of a manifest's `experiment`


class HashedInput:
    """Yields a task's rows once, and hashes them on the way."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._digest = hashlib.sha256()

    def __iter__(self) -> Iterator[Row]:
        reads_columns = self._task.reads_columns
        for row in self._task.read():
            if not isinstance(row, Row):
                raise ValueError(f"a task's `read` yields jaxinfer.tasks.Row, not {brief(row)}")
            content = [row.id, row.content, row.ground_truth, row.labels]
            if reads_columns and row.columns:
                content.append(row.columns)
            self._digest.update(hash_of(content).encode())
            yield row

    @property
    def hash(self) -> str:
        """The hash covers the rows that have been read so far."""
        return self._digest.hexdigest()


def hash_input(task: Task) -> str:
    rows = HashedInput(task)
    deque(rows, maxlen=0)
    return rows.hash


def describe_rows(task: Task, ids: Collection[str], input_hash: str) -> dict[str, str]:
    """Returns the prompts of these rows, or none if the input is no longer what was run."""
    rows = HashedInput(task)
    with suppress(ValueError):
        found = {str(row.id): task.describe(row) for row in rows if str(row.id) in ids}
        if rows.hash == input_hash:
            return found
    return {}
