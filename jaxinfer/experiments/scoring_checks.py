"""Checks that a task's references and columns suit its scoring, before a model loads."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from jaxinfer.experiments.scorer import COLUMN_FIELDS, Scorer
from jaxinfer.experiments.task_process import CallFailed
from jaxinfer.experiments.tasks.generate import Generate
from jaxinfer.tasks import Row, Task
from jaxinfer.utils.errors import brief, suggest

INSPECTED_ROWS = 1000
# An answer with more words than this is seldom repeated word for word.
MAX_ANSWER_WORDS = 15


def check_references(scorer: Scorer, rows: Iterable[Row]) -> list[str]:
    """Refuses a reference that no answer could match, and returns warnings of unlikely ones."""
    task = scorer.task
    can_refuse = task.reference_extract or task.metric in ("number", "choice", "math")
    is_literal = isinstance(task, Generate) and task.metric in (None, "exact_match", "substring")
    if not (can_refuse or is_literal):
        return []
    rows = (row for row in rows if row.ground_truth)
    shortest = [min(_references(scorer, row), key=len) for row in islice(rows, INSPECTED_ROWS)]
    for row in rows if can_refuse else ():
        _references(scorer, row)
    unlikely = [text for text in shortest if _is_worked_solution(text)] if is_literal else []
    if 2 * len(unlikely) <= len(shortest):
        return []
    return [
        f"most references look like worked solutions, such as {brief(unlikely[0])}, and "
        f"`{task.metric or 'exact_match'}` needs all of one in the output; to score the final "
        "answer, set task.reference_extract and task.extract, as to last_number or boxed"
    ]


def require_columns(task: Task) -> None:
    """Refuses a column in `keep_columns` or `group_by` that no row has."""
    missing = {name: key for key in COLUMN_FIELDS.values() for name in getattr(task, key) or ()}
    values: dict[str, Any] = {}
    for row in task.read() if missing else ():
        values = row.columns or row.labels
        missing = {name: key for name, key in missing.items() if name not in values}
        if not missing:
            return
    for name, key in missing.items():
        hint = f"; {suggest(name, values)}" if values else ""
        raise ValueError(f"task.{key}: no row has a column {name!r}{hint}")


def _references(scorer: Scorer, row: Row) -> list[str]:
    try:
        return list(map(str, scorer.references(row) or ()))
    except CallFailed as error:
        raise ValueError(f"{row.place}: {error}") from None


def _is_worked_solution(text: str) -> bool:
    return len(text.split()) > MAX_ANSWER_WORDS or "####" in text or r"\boxed" in text
