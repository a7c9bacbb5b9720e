"""Adds the score, and what goes with it, to a run's predictions."""

import logging
from contextlib import suppress
from typing import Any, Self

from jaxinfer.experiments.task_process import CallFailed, TaskProcess
from jaxinfer.scoring.registry import require_packages
from jaxinfer.tasks import Prediction, Row, Task

logger = logging.getLogger(__name__)

# These are the fields of a prediction that scoring adds.
SCORE_FIELDS = ("extracted", "vote", "ground_truth", "raw_ground_truth", "score", "score_error")
COLUMN_FIELDS = {"columns": "keep_columns", "groups": "group_by"}  # each with the task's key
LOGGED_FAILURES = 3


class Scorer:
    """Whatever may hang runs in a process of its own, which ends with each `with` block."""

    def __init__(self, task: Task, samples_per_row: int) -> None:
        require_packages(task.metric)
        self.task = task
        self._keeps_votes = samples_per_row > 1
        has_regex = isinstance(task.extract, dict) or isinstance(task.reference_extract, dict)
        may_hang = task.imports or has_regex or task.metric == "math"
        self._process = TaskProcess(task) if may_hang else None
        self._failures = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            self._process.close()

    @property
    def code(self) -> dict[str, str]:
        """Returns the hash of each of the user's modules."""
        return self._process.code if self._process and self.task.imports else {}

    def require_code(self) -> None:
        """Refuses code that cannot be imported."""
        _ = self.code

    def references(self, row: Row) -> list[Any] | None:
        return self._call("references", row)

    def scored(self, row: Row, prediction: Prediction) -> Prediction:
        fields = self._grade(row, prediction["prediction"])
        if not self._keeps_votes or "score" not in fields:
            fields.pop("vote", None)
        if fields.get("ground_truth") != row.ground_truth:
            fields["raw_ground_truth"] = row.ground_truth  # Another extractor will need it.
        if "error" in prediction and fields.keys() & {"score", "score_error"}:
            fields.pop("score_error", None)
            fields["score"] = 0.0
        return prediction | fields | named_columns(self.task, row)

    def _grade(self, row: Row, text: str) -> Prediction:
        try:
            return self._call("grade", row, text)
        except CallFailed as failure:
            self._failures += 1
            if self._failures <= LOGGED_FAILURES:
                logger.warning("warning: the scorer failed on row %r: %r", row.id, str(failure))
            references = row.ground_truth
            with suppress(CallFailed):
                references = self.references(row)
            fields = {"ground_truth": references} if references else {}
            return fields | {"score_error": str(failure)}

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._process:
            return self._process.call(method, *arguments)
        try:
            return getattr(self.task, method)(*arguments)
        except ValueError as error:
            raise CallFailed(str(error)) from None


def given_references(prediction: Prediction) -> list[Any] | None:
    """Returns a line's references as the input had them, however they were scored."""
    return prediction.get("raw_ground_truth", prediction.get("ground_truth"))


def named_columns(task: Task, row: Row) -> Prediction:
    """Returns a line's `columns` and `groups`. A column that a row lacks is null."""
    values = row.columns or row.labels
    return {
        field: {name: values.get(name) for name in names}
        for field, key in COLUMN_FIELDS.items()
        if (names := getattr(task, key))
    }
