"""Writes a sweep's results for spreadsheets and data frames, with a line for each run."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from jaxinfer.experiments.formatting import as_text, estimates
from jaxinfer.experiments.metrics import Metrics
from jaxinfer.experiments.run_folder import RunFolder

logger = logging.getLogger(__name__)

SWEEP_CSV = "sweep.csv"
_FIRST_COLUMN = "run_folder"
# A spreadsheet runs a cell that starts with one of these signs, even after blanks or quotes. Where
# the decimal sign is a comma, it also starts a new cell after a semicolon, and a new row after a
# line break.
_BEFORE_A_FORMULA = re.compile(r'(?:^|(?<=[;\r\n]))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')


def write_sweep_csv(folder: RunFolder, entries: Sequence[dict[str, Any]]) -> None:
    path = folder.path / SWEEP_CSV
    if path.exists() and not path.read_bytes().startswith(f"{_FIRST_COLUMN},".encode()):
        logger.warning("warning: '%s' is not jaxinfer's table, so it is left as it is", path)
        return
    rows = [
        {_FIRST_COLUMN: entry["folder"]}
        | {key: _setting(value) for key, value in entry["choices"].items()}
        | dict(_figures(entry["metrics"]))
        for entry in entries
    ]
    columns = sorted(dict.fromkeys(chain.from_iterable(rows)), key=lambda name: name == "warnings")
    text = io.StringIO()
    for cells in (columns, *([row.get(column) for column in columns] for row in rows)):
        csv.writer(text).writerow(map(_never_a_formula, cells))
    folder.write_text(SWEEP_CSV, text.getvalue())


def _setting(value: Any) -> Any:
    return value if type(value) in (int, float) else as_text(value)


def _figures(metrics: Metrics) -> Iterator[tuple[str, Any]]:
    """Yields every single number, with the two ends of its interval after it, and the warnings."""
    speed = metrics["speed"] or {}
    metrics = estimates(metrics) | {f"speed.{name}": value for name, value in speed.items()}
    for name, value in metrics.items():
        if isinstance(value, int | float) and name != "format_version":
            yield name, value
            if interval := metrics.get(f"{name}_interval"):
                yield f"{name}_low", interval[0]
                yield f"{name}_high", interval[1]
    yield "warnings", ". ".join(metrics["warnings"])


def _never_a_formula(cell: Any) -> Any:
    return _BEFORE_A_FORMULA.sub("'", cell) if isinstance(cell, str) else cell
