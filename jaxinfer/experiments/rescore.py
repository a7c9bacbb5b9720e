"""Scores a run's stored predictions again, without a model."""

import dataclasses
from collections.abc import Iterable, Iterator
from itertools import groupby

from jaxinfer.experiments.records.fields import Columns
from jaxinfer.experiments.scorer import SCORE_FIELDS, Scorer, given_references
from jaxinfer.tasks import Prediction, Row

LABELS = ("subset", "length", "depth")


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
            # A generated task has no record, and knows its answer only once it is tokenized.
            is_known = found.ground_truth or found.columns
            row = found if is_known else dataclasses.replace(found, ground_truth=row.ground_truth)
        for sample in samples:
            kept = {key: value for key, value in sample.items() if key not in SCORE_FIELDS}
            yield scorer.scored(row, kept)


def stored_row(prediction: Prediction) -> Row:
    return Row(
        prediction["id"],
        ground_truth=given_references(prediction),
        labels={name: prediction[name] for name in LABELS if name in prediction},
        columns=Columns(prediction.get("groups", {}) | prediction.get("columns", {})),
    )
