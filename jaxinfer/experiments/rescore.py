"""Scores a run's stored predictions again, without a model."""

import dataclasses
from collections.abc import Iterable, Iterator
from itertools import groupby

from jaxinfer.experiments.records.fields import Columns
from jaxinfer.experiments.scorer import COLUMN_FIELDS, SCORE_FIELDS, Scorer, given_references
from jaxinfer.tasks import Prediction, Row

LABELS = ("subset", "length", "depth")
_SCORERS_FIELDS = {*SCORE_FIELDS, *COLUMN_FIELDS}
_NO_LABELS = {
    *_SCORERS_FIELDS,
    *("id", "index", "prediction", "token_ids", "finish_reason", "looping", "prompt_tokens"),
    *("reasoning", "reasoning_tokens", "reasoning_ended", "logprobs", "prompt_logprobs", "error"),
}


def rescored(
    predictions: Iterable[Prediction], scorer: Scorer, rows: Iterable[Row] = ()
) -> Iterator[Prediction]:
    """The predictions are in the order of `rows`. Without those, each line must do by itself."""
    remaining = iter(rows)
    for row_id, group in groupby(predictions, lambda prediction: str(prediction["id"])):
        samples = list(group)
        if "token_logprobs" in samples[0]:  # The row is a text, and has no answer to score.
            yield from samples
            continue
        row = stored_row(samples[0])
        if found := next((each for each in remaining if str(each.id) == row_id), None):
            row = _as_encoded(found, samples[0], is_users="name" in scorer.task.imports)
        for sample in samples:
            kept = {key: value for key, value in sample.items() if key not in _SCORERS_FIELDS}
            yield scorer.scored(row, kept)


def _as_encoded(row: Row, prediction: Prediction, is_users: bool) -> Row:
    """Adds what only the task's `encode` knew, which is in the line and not in the input."""
    if is_users:
        labels = {key: value for key, value in prediction.items() if key not in _NO_LABELS}
        return dataclasses.replace(row, ground_truth=given_references(prediction), labels=labels)
    if row.ground_truth or row.columns:
        return row
    return dataclasses.replace(row, ground_truth=given_references(prediction))


def stored_row(prediction: Prediction) -> Row:
    return Row(
        prediction["id"],
        ground_truth=given_references(prediction),
        labels={name: prediction[name] for name in LABELS if name in prediction},
        columns=Columns(prediction.get("groups", {}) | prediction.get("columns", {})),
    )
