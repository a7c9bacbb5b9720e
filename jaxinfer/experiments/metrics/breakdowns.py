"""Keeps a summary for each subset, length and depth, and for each value of a grouped column."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from jaxinfer.experiments.metrics.outcome import Outcome
from jaxinfer.experiments.metrics.summary import Metrics, Summary

LABELS = {
    "by_subset": ("subset",),
    "by_length": ("length",),
    "by_depth": ("depth",),
    "by_length_and_depth": ("length", "depth"),
}


class Breakdowns:
    def __init__(self) -> None:
        self._by_labels: dict[str, dict[tuple[Any, ...], Summary]] = {
            name: defaultdict(Summary) for name in LABELS
        }
        # A column's value may be a list or a mapping, so its JSON text is the key.
        self._by_column: dict[str, dict[str, Summary]] = defaultdict(lambda: defaultdict(Summary))

    def summaries_of(self, sample: Outcome) -> Iterator[Summary]:
        """Yields the summary of each group that the sample's row belongs to."""
        for name, labels in LABELS.items():
            key = tuple(getattr(sample, label) for label in labels)
            if None not in key:
                yield self._by_labels[name][key]
        for column, value in sample.groups.items():
            yield self._by_column[column][json.dumps(value)]

    def metrics(self) -> Metrics:
        metrics: Metrics = {
            name: [
                dict(zip(LABELS[name], key, strict=True)) | groups[key].metrics()
                for key in sorted(groups)
            ]
            for name, groups in self._by_labels.items()
        }
        if self._by_column:
            metrics["by_column"] = {
                column: [
                    {"value": json.loads(key)} | groups[key].metrics()
                    for key in sorted(groups, key=_numbers_first)
                ]
                for column, groups in self._by_column.items()
            }
        return metrics


def _numbers_first(key: str) -> tuple[bool, float, str]:
    """A CSV file holds its numbers as text, and level "10" must still come after level "9"."""
    try:
        return False, float(key.strip('"')), key
    except ValueError:
        return True, 0, key
